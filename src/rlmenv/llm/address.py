from rlmenv.llm.endpoints import HUGGING_FACE as HUGGING_FACE  # SHIM
