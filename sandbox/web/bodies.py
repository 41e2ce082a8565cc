"""What the API takes and gives. The OpenAPI document is made from these."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sandbox.approvals import ApprovalRequest, Stop
from sandbox.models import JsonObject, Result

MAX_WAIT = 300  # seconds


class _Sent(BaseModel):
    # A misspelled `context` must not start a run without one.
    model_config = ConfigDict(extra="forbid", strict=True)


class InRun(_Sent):
    secrets: dict[str, str] = Field({}, description="The run's credentials. Never stored.")


class NewRun(InRun):
    prompt: str = Field("", description="The user's own words.")
    context: JsonObject = Field({}, description="What the application knows, such as the user.")


class NewText(InRun):
    source: Literal["user", "untrusted"] = Field(
        description="Later words of the user, or text from elsewhere that the model is shown."
    )
    text: str


class ToolCalls(InRun):
    tool_calls: list[Any] | JsonObject | None = Field(
        description="The model's whole reply, or its `tool_calls`, `output` or `content`."
    )
    wait: float = Field(0, ge=0, le=MAX_WAIT, description="Seconds to wait for approvals.")


class Relayed(_Sent):
    on_behalf_of: str | None = Field(None, description="From a relay: the approver's name.")


class NewAnswer(Relayed):
    action: Literal["approve", "reject", "edit"]
    reason: str = Field("", description="With `reject`. The model reads it.")
    arguments: JsonObject | None = Field(None, description="With `edit`: all the arguments.")
    for_run: bool = Field(False, description="With `approve`: also allow the request's `scope`.")
    only: str = Field("", description="With `for_run`: a key of the request's `scopes`.")
    also: list[str] = Field([], description="Further requests of its `batch`, to answer alike.")
    revision: int = Field(0, description="The request's, as the approver saw it.")

    @model_validator(mode="after")
    def _arguments_mean_edit(self) -> Self:
        if (self.arguments is not None) != (self.action == "edit"):
            raise ValueError("`arguments` and the action `edit` go together")
        return self


class NewStop(_Sent):
    run_id: str | None = None
    tool: str | None = None
    context: JsonObject | None = None
    all: bool = Field(
        default=False, description="In place of the three above: all that the token sees."
    )
    reason: str = ""


class Reviewed(_Sent):
    digest: str = Field(min_length=1, description="Of the review that was shown.")
    paths: list[str] | None = Field(None, description="Only these files or folders.")


class FileChange(BaseModel):
    path: str
    kind: Literal["added", "changed", "deleted"]
    conflict: bool = Field(description="The real file has changed too.")
    warning: str | None
    diff: str


class ChangeList(BaseModel):
    changes: list[FileChange]
    left_out: dict[str, str] = Field(description="Paths that stay in the copy, and why.")
    digest: str
    can_undo: bool


class Paths(BaseModel):
    paths: list[str]


class StopList(BaseModel):
    stops: list[Stop]


class Tools(BaseModel):
    tools: list[JsonObject]


class RunInfo(BaseModel):
    id: str
    context: JsonObject
    pending: list[Result]


class Replies(BaseModel):
    messages: list[JsonObject] = Field(description="For the model, in the form of its API.")
    results: list[Result] = Field(description="One for each call, in order, for your program.")
    pending: bool = Field(description="A call waits. Repeat the request, with its key, to go on.")


class Inbox(BaseModel):
    requests: list[ApprovalRequest] = Field(description="Oldest first.")


class Error(BaseModel):
    error: str
    field: str | None = Field(None, description="The argument at fault, in an edit.")


ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "Refused. `error` says why."},
    503: {"model": Error, "description": "Busy, or the store is down. Repeat the request."},
}
