from rlmenv.cli.output import say as say  # SHIM
