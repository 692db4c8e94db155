from rlmenv.context import digest as digest  # SHIM
