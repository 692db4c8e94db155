from rlmenv.train.trainers import keep_freed_memory as keep_freed_memory  # SHIM
