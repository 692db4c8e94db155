from rlmenv.eval.summary import Spread as Spread  # SHIM
