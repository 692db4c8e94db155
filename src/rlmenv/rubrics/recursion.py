from rlmenv.rubrics.propagation import reset_async as reset_async  # SHIM
