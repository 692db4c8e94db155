from rlmenv.run_folder import try_lock as try_lock  # SHIM
