"""A conversation, kept in its run's transcript so that any process can carry it on.

The transcript is a list of entries, each written whole before anything acts on it:

    user      the user's words
    step      a reply of the model, with its calls as they came
    answers   one tool message for each call of the step before, with their pictures
"""

import secrets
from collections.abc import Iterator
from dataclasses import asdict

from sandbox.agent.tidy import sendable, text_of
from sandbox.agent.values import Step, TokenUsage
from sandbox.errors import RunError
from sandbox.models import JsonObject, Result, ToolCall
from sandbox.run import Run
from sandbox.tools.wire import tool_messages

_NO_MEDIA = "[The pictures and files were left out, since this model's endpoint refused them.]"


class History:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.entries: list[JsonObject] = []
        self._read_up_to = 0
        for number, entry in self._next_entries():
            self._keep(number, entry)

    @property
    def api(self) -> str:
        if not self.entries:
            raise RunError(f"Run {self.run.id} has no history: it was not started by an agent.")
        return str(self.entries[0]["api"])

    @property
    def last(self) -> JsonObject:
        return self.entries[-1]

    @property
    def messages(self) -> list[JsonObject]:
        """Pictures that the endpoint has refused stay out, or it would refuse every request."""
        refused = (step["position"] for step in _steps(self.entries) if step.get("text_only"))
        return self.with_media_after(max(refused, default=0))

    def with_media_after(self, position: int) -> list[JsonObject]:
        return [
            _as_text(item) if at < position and entry["kind"] == "answers" else item
            for at, entry in enumerate(self.entries)
            for item in entry["items"]
        ]

    @property
    def tokens(self) -> TokenUsage:
        return sum((TokenUsage(*step["tokens"]) for step in _steps(self.entries)), TokenUsage())

    @property
    def call_ids(self) -> set[str]:
        return {call["provider_id"] for step in _steps(self.entries) for call in step["calls"]}

    @property
    def steps_of_turn(self) -> list[JsonObject]:
        """The model's replies since the user last spoke."""
        start = max(entry["position"] for entry in self.entries if entry["kind"] == "user")
        return _steps(self.entries[start:])

    @property
    def open_calls(self) -> list[ToolCall]:
        """The calls that the model has made and not yet had an answer to."""
        return [ToolCall(**call) for call in self.last.get("calls", ())]

    def add_user(self, text: str, *, system: str | None = None, **facts: object) -> None:
        items = [{"role": "system", "content": system}] if system else []
        self._add("user", sendable([*items, {"role": "user", "content": text}]), **facts)

    def add_step(self, step: Step, choice: str, *, last: bool, text_only: bool) -> None:
        self._add(
            "step",
            step.items,
            calls=list(map(asdict, step.calls)),
            text=step.text,
            tokens=[step.tokens.input, step.tokens.output],
            ending=step.ending,
            choice=choice,
            last=last,
            text_only=text_only,
        )

    def add_answers(self, pairs: list[tuple[ToolCall, Result]]) -> None:
        self._add("answers", sendable(tool_messages(*zip(*pairs, strict=True))))

    def _add(self, kind: str, items: list[JsonObject], **facts: object) -> None:
        position, key = len(self.entries), secrets.token_hex(8)
        entry = {"kind": kind, "position": position, "key": key, "items": items, **facts}
        self.run.transcript.append([entry])
        # Of two processes that carry on one run, only the first to write may act on what it wrote.
        number, first = next(self._next_entries())
        if first["key"] != key:
            raise RunError(f"Run {self.run.id} is being carried on elsewhere, so this copy stops.")
        self._keep(number, entry)

    def _next_entries(self) -> Iterator[tuple[int, JsonObject]]:
        """Skips notes, and entries whose position another process had already written."""
        stored = self.run.transcript.since(self._read_up_to)
        return (pair for pair in stored if pair[1].get("position") == len(self.entries))

    def _keep(self, number: int, entry: JsonObject) -> None:
        self._read_up_to = number
        self.entries.append(entry)


def _as_text(answer: JsonObject) -> JsonObject:
    field = "output" if "output" in answer else "content"
    if isinstance(answer[field], str):
        return answer
    return {**answer, field: f"{text_of(answer[field])}\n{_NO_MEDIA}"}


def _steps(entries: list[JsonObject]) -> list[JsonObject]:
    return [entry for entry in entries if entry["kind"] == "step"]
