from rlmenv.context import ContextShape as ContextShape  # SHIM
from rlmenv.context import as_text as as_text  # SHIM
