from rlmenv.sandbox.limits import SandboxOptions as SandboxOptions  # SHIM
