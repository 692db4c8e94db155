from rlmenv.eval.results import REPORT as REPORT  # SHIM
from rlmenv.eval.results import SUMMARY as SUMMARY  # SHIM
from rlmenv.eval.results import ResultsFolder  # SHIM
from rlmenv.eval.results import read_results as read_results  # SHIM

Folder = ResultsFolder  # SHIM
