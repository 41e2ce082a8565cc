"""What an agent hands back, and what its parts hand to each other."""

from dataclasses import dataclass, field
from enum import StrEnum

from sandbox.models import JsonObject, Result, ToolCall


class ReplyStatus(StrEnum):
    DONE = "done"
    PENDING = "pending"  # a call waits for approval
    STEP_LIMIT = "step_limit"  # the model was made to answer without tools
    CUT_OFF = "cut_off"  # the answer reached the token limit
    REFUSED = "refused"  # by the model, or by the provider's filter
    STOPPED = "stopped"  # by an operator, so the model is not asked again


@dataclass(frozen=True, slots=True)
class TokenUsage:
    input: int = 0
    output: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output

    def __add__(self, other: TokenUsage) -> TokenUsage:
        return TokenUsage(self.input + other.input, self.output + other.output)


@dataclass(frozen=True, slots=True)
class Reply:
    run_id: str
    status: ReplyStatus
    text: str
    results: list[Result]  # of the calls handled since `run` or `resume` was called
    pending: list[Result]  # the calls that wait for approval
    tokens: TokenUsage  # of the whole conversation
    messages: list[JsonObject] = field(repr=False)  # the history, as the provider gets it


class Listener:
    """Follows an agent as it works. Override what you need."""

    def on_text(self, text: str) -> None:
        """The model's words: piece by piece when streamed, and otherwise a message at a time."""

    def on_calls(self, calls: list[ToolCall]) -> None:
        """The calls of one step are about to enter the gate."""

    def on_result(self, call: ToolCall, result: Result) -> None:
        """A call has ended, or waits for approval."""

    def on_retry(self, reason: str) -> None:
        """A reply was unusable and is asked for again. Its text so far is void."""


class Unusable(Exception):
    """This reply is of no use, but the next may be."""


@dataclass(frozen=True, slots=True)
class Step:
    """One reply of the model, the same for both APIs."""

    items: list[JsonObject]  # fit to go back as history
    calls: list[ToolCall]  # for the gate, with their arguments as they came
    text: str
    tokens: TokenUsage
    ending: ReplyStatus  # of the whole reply, if this step turns out to be the last
