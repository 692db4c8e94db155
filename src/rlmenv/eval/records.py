from rlmenv.eval.results import EpisodeResult as EpisodeResult  # SHIM
from rlmenv.eval.results import Status as Status  # SHIM
