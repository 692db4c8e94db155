from rlmenv.rubrics.scoring import explain as explain  # SHIM
from rlmenv.rubrics.scoring import explain_blocking as explain_blocking  # SHIM
