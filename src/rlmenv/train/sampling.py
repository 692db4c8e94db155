from rlmenv.llm.generation import Sampler as Sampler  # SHIM
