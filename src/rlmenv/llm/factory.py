from rlmenv.llm.embedded import embedded_model as embedded_model  # SHIM
from rlmenv.llm.model_strings import load_model as load_model  # SHIM
from rlmenv.llm.model_strings import provider_of as provider_of  # SHIM
