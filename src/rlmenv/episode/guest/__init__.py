"""The side of an episode that runs inside the sandbox. It imports little: each module is paid on every fork."""
