"""This package encodes, hashes, measures and caches contexts.

A context is the input of an episode: text, or a JSON-like value of dicts, lists, tuples and scalars.
"""

from rlmenv.context.cache import ContextCache, LoadedContext
from rlmenv.context.encoding import (
    NO_CONTEXT,
    TASK_JSON,
    TRACE_JSON,
    WIRE_JSON,
    TaggedJSON,
    as_text,
    from_array,
    same_text,
    text_pieces,
    value_pieces,
)
from rlmenv.context.hashing import Fingerprint, context_sha256, digest, digest_all, fingerprint
from rlmenv.context.objects import Packed, has_packed, pack_objects
from rlmenv.context.shape import ContextShape
from rlmenv.context.size import require_size

__all__ = [
    "NO_CONTEXT",
    "TASK_JSON",
    "TRACE_JSON",
    "WIRE_JSON",
    "ContextCache",
    "ContextShape",
    "Fingerprint",
    "LoadedContext",
    "Packed",
    "TaggedJSON",
    "as_text",
    "context_sha256",
    "digest",
    "digest_all",
    "fingerprint",
    "from_array",
    "has_packed",
    "pack_objects",
    "require_size",
    "same_text",
    "text_pieces",
    "value_pieces",
]
