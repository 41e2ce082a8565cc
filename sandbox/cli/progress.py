"""Shows an agent at work: its answer on standard output, all else on standard error."""

from dataclasses import asdict

from sandbox.agent import Listener, Reply
from sandbox.cli.common import note, say, say_json
from sandbox.executor import Executor
from sandbox.models import Result, ToolCall
from sandbox.text import one_line, visible

WIDTH = 120


class Progress(Listener):
    def __init__(self, executor: Executor, *, live: bool, as_json: bool) -> None:
        self._executor = executor
        self._shown: set[tuple[str, str]] = set()  # a resumed step reports all its calls again
        self._live = live and not as_json
        self._as_json = as_json
        self._text: list[str] = []  # of the reply that is coming in

    def on_text(self, text: str) -> None:
        self._text.append(text)
        if self._live:
            print(visible(text), end="", flush=True)

    def on_calls(self, calls: list[ToolCall]) -> None:
        self.end_text()

    def on_result(self, call: ToolCall, result: Result) -> None:
        if (result.id, result.status) in self._shown:
            return
        self._shown.add((result.id, result.status))
        if (tool := self._executor.policy.tools.get(call.name)) and tool.sensitive:
            note(f"  {call.name}\n    {result.status}")
            return
        shown = self._executor.registry.secrets.scrub(f"{call.name} {call.arguments or ''}")
        note(f"  {_short(shown)}\n    {result.status}: {_short(result.content)}")

    def on_retry(self, reason: str) -> None:
        self.end_text()
        note(f"Trying again: {reason}.")

    def end_text(self) -> None:
        """Close text that turned out not to be the answer."""
        text, self._text = "".join(self._text), []
        if text and self._live:
            say()
        elif text.strip():
            note(text)

    def show(self, reply: Reply) -> None:
        if self._live and self._text:
            say()
        elif self._as_json:
            say_json(_as_json(reply))
        elif reply.text and not reply.pending:
            say(reply.text)
        self._text = []


def _as_json(reply: Reply) -> dict[str, object]:
    tokens = reply.tokens
    return {
        "run_id": reply.run_id,
        "status": reply.status,
        "text": reply.text,
        "results": [
            {**asdict(result), "media": [media.to_json() for media in result.media]}
            for result in reply.results
        ],
        "pending": [result.id for result in reply.pending],
        "tokens": {"input": tokens.input, "output": tokens.output, "total": tokens.total},
    }


def _short(text: str) -> str:
    return one_line(text[:WIDTH]) + "…" * (len(text) > WIDTH)
