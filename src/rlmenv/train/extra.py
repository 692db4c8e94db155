from rlmenv.train.dependencies import dataset_of as dataset_of  # SHIM
