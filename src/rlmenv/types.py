"""The vocabulary: actions, observations, states, usage and stop reasons."""

import reprlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Generic, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from rlmenv.errors import ConfigError
from rlmenv.options import AmountOrZero, check
from rlmenv.places import describe_place

Message: TypeAlias = dict[str, str]
"""One chat message: `{"role": "system" | "user" | "assistant", "content": text}`."""

DEFAULT_MAX_STEPS = 30
"""The steps in an episode of the REPL environment, unless its options say otherwise."""


class StopReason(StrEnum):
    """The reason for which an episode or a run ended. Only `FINAL` and `FORCED` come with an answer."""

    FINAL = "final"
    FORCED = "forced"
    MAX_ITERATIONS = "max_iterations"
    BUDGET = "budget"
    TIMEOUT = "timeout"
    CONTEXT_WINDOW = "context_window"
    CANCELLED = "cancelled"
    ERROR = "error"
    SANDBOX_LOST = "sandbox_lost"
    REFUSED = "refused"


@dataclass(frozen=True, slots=True)
class Usage:
    """The calls, tokens and dollars that models consumed. `cost_usd` is `None` once any call's price is unknown."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0

    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def to_dict(self) -> dict[str, Any]:
        """Give the four fields as JSON data."""
        return asdict(self)

    def __add__(self, other: "Usage") -> "Usage":
        cost = None if self.cost_usd is None or other.cost_usd is None else self.cost_usd + other.cost_usd
        return Usage(
            self.calls + other.calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            cost,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        cost = None if other.cost_usd is None else -other.cost_usd
        return self + Usage(-other.calls, -other.input_tokens, -other.output_tokens, cost)


@dataclass(frozen=True, slots=True)
class Evidence:
    """A passage of the input that a run cited, and that was found there.

    Attributes:
        source: Its file or key. It is `None` for a context that is one text with no name.
        line: The line of that text on which it starts, counted from 1.
        quote: The passage, as the input has it.
        page: Its page or slide, in a document that has them.
        sheet: Its sheet, in a workbook.
    """

    source: str | None
    line: int
    quote: str
    page: int | None = None
    sheet: str | None = None

    @property
    def place(self) -> str:
        """This is where the passage stands, on one line, such as `report.pdf, page 3, line 41`."""
        return describe_place(self.source, self.line, self.page, self.sheet)


@dataclass(frozen=True, slots=True)
class Price:
    """A model's price, in US dollars per million tokens."""

    input: float
    output: float

    def __post_init__(self) -> None:
        check("An input price", self.input, AmountOrZero)
        check("An output price", self.output, AmountOrZero)

    @classmethod
    def of(cls, price: "Price | Sequence[float] | None") -> "Price | None":
        """Check a price as a user gave it, which may be a pair."""
        if isinstance(price, tuple | list) and len(price) == 2:
            return Price(*price)
        if not isinstance(price, Price | None):
            given = reprlib.repr(price)
            raise ConfigError(f"A price is (IN, OUT), in dollars per million input and output tokens, not {given}.")
        return price

    def cost(self, input_tokens: int, output_tokens: int) -> float:
        """What one call costs, in US dollars."""
        return (input_tokens * self.input + output_tokens * self.output) / 1e6

    def cost_with_cache(self, input_tokens: int, output_tokens: int, read: int, written: int) -> float:
        """The cost if a cache served or stored parts of the input. Only a known model's price has rates for those."""
        return self.cost(input_tokens, output_tokens)

    def at_most(self, input_tokens: int) -> "Price":
        """Give the highest rates that a call with up to so many input tokens can pay."""
        return self


class Action(BaseModel):
    """The base of the actions that an agent sends to an environment."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, arbitrary_types_allowed=True)

    metadata: dict[str, Any] = Field(default_factory=dict)


class Observation(BaseModel):
    """The base of the observations that an environment sends back."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, arbitrary_types_allowed=True)

    done: bool = False
    reward: bool | int | float | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)


class State(BaseModel):
    """The base of the states in which an environment describes its episode."""

    model_config = ConfigDict(extra="allow", validate_assignment=True, arbitrary_types_allowed=True)

    episode_id: str | None = None
    step_count: int = Field(default=0, ge=0)


Obs = TypeVar("Obs")


@dataclass
class StepResult(Generic[Obs]):
    """A client's view of one `reset` or `step`."""

    observation: Obs
    reward: float | None = None
    done: bool = False
    metadata: dict[str, Any] | None = None

    @classmethod
    def of(cls, observation: Any) -> "StepResult[Any]":
        """The result that holds `observation`, with its reward, ending and metadata."""
        return cls(observation, observation.reward, observation.done, observation.metadata)


class REPLAction(Action):
    """An action in the REPL. It runs `code`, and with `is_final` it then ends the episode with `final_answer`."""

    code: str = ""
    is_final: bool = False
    final_answer: str | None = None

    @classmethod
    def submitting(cls, answer: object) -> "REPLAction":
        """The action that ends the episode with `answer`."""
        return cls(is_final=True, final_answer=None if answer is None else str(answer))

    @classmethod
    def showing(cls, name: str) -> "REPLAction":
        """The action that prints a variable."""
        if not name.isidentifier():
            raise ValueError(f"{name!r} is not a variable's name. Use execute() for an expression.")
        return cls(code=f"print(repr({name}))")


class CodeBlockResult(BaseModel):
    """The result of running one cell. `locals_snapshot` maps each variable to a short description of its value."""

    stdout: str = ""
    stderr: str = ""
    locals_snapshot: dict[str, str] = Field(default_factory=dict)
    execution_time: float = 0.0
    success: bool = True
    exception: str | None = None


class REPLObservation(Observation):
    """The outcome of one step in the REPL.

    `metadata` always has `task_prompt`, `final_answer`, `stop_reason`, `usage` and `scores`.
    """

    result: CodeBlockResult = Field(default_factory=CodeBlockResult)
    context_preview: str | None = None
    context_length: int = 0
    available_variables: list[str] = Field(default_factory=list)
    iteration: int = 0
    max_iterations: int = DEFAULT_MAX_STEPS


class REPLState(State):
    """The state of a REPL episode so far. It never holds the expected answer or a credential.

    A server leaves a large `context` out, and sets `context_omitted`.
    """

    context: Any = None
    context_omitted: bool = False
    task_prompt: str | None = None
    iteration: int = 0
    max_iterations: int = DEFAULT_MAX_STEPS
    namespace_keys: list[str] = Field(default_factory=list)
    final_answer: str | None = None
    total_execution_time: float = 0.0
