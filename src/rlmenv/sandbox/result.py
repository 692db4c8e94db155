from rlmenv.sandbox.results import CellResult as CellResult  # SHIM
from rlmenv.sandbox.results import CellStatus as CellStatus  # SHIM
