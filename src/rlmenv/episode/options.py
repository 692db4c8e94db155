"""How an episode is set up."""

from dataclasses import dataclass, field

from rlmenv.checks import require_amount, require_count
from rlmenv.episode.tools import Tool, as_tools
from rlmenv.sandbox.options import SandboxOptions


@dataclass(frozen=True)
class EpisodeOptions:
    """`call_timeout_s` bounds one model call, and all the tool calls of one step together."""

    context_preview_length: int = 500
    call_timeout_s: float = 900.0
    tools: tuple[Tool, ...] = ()
    sandbox: SandboxOptions = field(default_factory=SandboxOptions)

    def __post_init__(self) -> None:
        require_count("context_preview_length", self.context_preview_length, minimum=0)
        require_amount("call_timeout_s", self.call_timeout_s)
        object.__setattr__(self, "tools", as_tools(self.tools))
