from rlmenv.context import TRACE_JSON  # SHIM
from rlmenv.context import context_sha256 as context_sha256  # SHIM

tagged = TRACE_JSON.tag  # SHIM
untag = TRACE_JSON._untag  # SHIM: `json.loads(text, object_hook=untag)` is `TRACE_JSON.loads(text)`
