from rlmenv.context import text_pieces as text_pieces  # SHIM
