from rlmenv.rubrics.answers import fold as fold  # SHIM
from rlmenv.rubrics.answers import read_collection as read_collection  # SHIM
from rlmenv.rubrics.answers import read_number as read_number  # SHIM
