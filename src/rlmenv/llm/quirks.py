"""What a model will not accept, learned from its refusals so that each is paid for once."""

import re
from dataclasses import dataclass, replace

_UNSUPPORTED = re.compile(r"support|unknown|unrecognized|unexpected|not permitted|not allowed|deprecated|extra", re.I)
_OUT_OF_RANGE = re.compile(r"between|range|maximum|less than", re.I)
_REPLY_LIMIT = re.compile(r"(?:at most|less than or equal to|maximum value .{0,40}? is|\d >) `?(\d+)")


@dataclass(frozen=True, slots=True)
class Quirks:
    """How to word a request for one model. Each field changes at most once, or only falls, so learning ends."""

    takes_temperature: bool = True
    takes_system: bool = True
    limit_renamed: bool = False
    longest_reply: int | None = None

    def after(self, refusal: str, max_tokens: int) -> "Quirks":
        """These quirks, plus whatever `refusal` teaches. The reply's limit is renamed or lowered, never dropped."""
        if "temperature" in refusal.lower() and not _OUT_OF_RANGE.search(refusal) and self.takes_temperature:
            return replace(self, takes_temperature=False)
        if re.search(r"max_(completion_)?tokens", refusal):
            if limit := _REPLY_LIMIT.search(refusal):
                return replace(self, longest_reply=int(limit[1])) if 0 < int(limit[1]) < max_tokens else self
            if _UNSUPPORTED.search(refusal):
                return replace(self, limit_renamed=True)
        if "system" in refusal.lower() and _UNSUPPORTED.search(refusal):
            return replace(self, takes_system=False)
        return self
