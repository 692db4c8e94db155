from rlmenv.protocol import is_loopback as is_loopback  # SHIM
