from rlmenv.train.folder import draw_curve as draw_curve  # SHIM
