from rlmenv.sandbox.sandbox import Sandbox as Sandbox  # SHIM
