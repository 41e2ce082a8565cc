"""What the API takes and gives. The OpenAPI document is made from these."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sandbox.approvals import ApprovalRequest
from sandbox.models import JsonObject, Result

MAX_BATCH = 128
MAX_WAIT = 300  # seconds


class _Sent(BaseModel):
    # A misspelled `context` must not start a run without one.
    model_config = ConfigDict(extra="forbid", strict=True)


class NewRun(_Sent):
    prompt: str = Field("", description="The user's own words.")
    context: JsonObject = Field({}, description="What the application knows, such as the user.")


class NewText(_Sent):
    source: Literal["user", "untrusted"] = Field(
        description="Later words of the user, or text from elsewhere that the model is shown."
    )
    text: str


class ToolCalls(_Sent):
    tool_calls: list[Any] | None = Field(
        max_length=MAX_BATCH,
        description="A chat message's `tool_calls`, or a response's `output`, unchanged.",
    )
    wait: float = Field(0, ge=0, le=MAX_WAIT, description="Seconds to wait for approvals.")


class NewAnswer(_Sent):
    action: Literal["approve", "reject", "edit"]
    reason: str = Field("", description="With `reject`. The model reads it.")
    arguments: JsonObject | None = Field(None, description="With `edit`: all the arguments.")
    for_run: bool = Field(False, description="With `approve`: also allow the request's `scope`.")

    @model_validator(mode="after")
    def _arguments_mean_edit(self) -> Self:
        if (self.arguments is not None) != (self.action == "edit"):
            raise ValueError("`arguments` and the action `edit` go together")
        return self


class Tools(BaseModel):
    tools: list[JsonObject]


class RunInfo(BaseModel):
    id: str
    context: JsonObject
    pending: list[Result]


class Replies(BaseModel):
    messages: list[JsonObject] = Field(description="One for each call, in order, for the model.")
    results: list[Result] = Field(description="One for each call, in order, for your program.")
    pending: bool = Field(description="A call waits. Repeat the request, with its key, to go on.")


class Inbox(BaseModel):
    requests: list[ApprovalRequest] = Field(description="Oldest first.")


class Error(BaseModel):
    error: str


ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "Refused. `error` says why."},
    503: {"model": Error, "description": "Busy, or the store is down. Repeat the request."},
}
