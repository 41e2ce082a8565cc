"""Asking the person at the terminal."""

import json
import sys
import threading

from sandbox.approvals.values import Answer, ApprovalRequest
from sandbox.errors import InvalidArguments
from sandbox.models import Json
from sandbox.text import one_line, visible

_one_at_a_time = threading.Lock()


def ask_in_terminal(request: ApprovalRequest) -> Answer:
    """The default answer is no. Without a terminal the call stays pending."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr and sys.stderr.isatty()):
        return Answer.later()
    with _one_at_a_time:
        _discard_typed_ahead()
        _show(f"\nApproval needed\n{describe(request)}")
        try:
            while (answer := _ask(request)) is None:
                pass
        except EOFError:
            _show("")
            return Answer.reject()
        return answer


def describe(request: ApprovalRequest) -> str:
    """All of a request. Each line that a model wrote is marked, so none can pose as ours."""
    lines = [f"Tool: {one_line(request.tool)}  ({request.id})", "Arguments:"]
    for name, value in request.arguments.items():
        lines += _argument(name, value)
    if not request.arguments:
        lines.append("  none")
    if request.diff is not None:
        lines += ["Change:", *_quoted(request.diff.removesuffix("\n"))]
    if request.void:
        lines.append(f"Out of date: {one_line(request.void)}")
    if request.context:
        lines.append(f"Context: {_json(request.context)}")
    lines += ["Why it asks:", *(f"  {one_line(reason)}" for reason in request.why)]
    lines += ["What it can touch:", *(f"  {one_line(line)}" for line in request.reach)]
    return "\n".join(lines)


def _argument(name: str, value: Json) -> list[str]:
    if isinstance(value, str) and "\n" in value:
        return [f"  {one_line(name)}:", *_quoted(value)]
    return [f"  {one_line(name)}: {_json(value)}"]


def _json(value: Json) -> str:
    return one_line(json.dumps(value, ensure_ascii=False))


def _quoted(text: str) -> list[str]:
    return [f"    | {line}" for line in visible(text).split("\n")]


def _ask(request: ApprovalRequest) -> Answer | None:
    """None asks again."""
    allow = ", [a]llow for this run" if request.scope else ""
    choice = _read(f"Run it? [y]es, [N]o, [r]eject with a reason, [e]dit{allow}: ").lower()
    if choice in ("y", "yes"):
        return Answer.approve()
    if choice in ("", "n", "no"):
        return Answer.reject()
    if choice in ("r", "reject"):
        return Answer.reject(_read("Reason, for the model: ")[:1000])
    if choice in ("e", "edit"):
        return _edit(request)
    if choice in ("a", "allow") and request.scope:
        _show(f"This allows: {request.scope}")
        if _read("Allow that? [y/N] ").lower() in ("y", "yes"):
            return Answer.approve(for_run=True)
    return None


def _edit(request: ApprovalRequest) -> Answer | None:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    from sandbox.tools.arguments import parse

    _show("Edit the arguments, then press Enter to run the call. An empty line goes back.")
    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
    plain = json.dumps(request.arguments, ensure_ascii=False)
    text = plain if visible(plain) == plain else json.dumps(request.arguments)
    while text := session.prompt("> ", default=text, in_thread=True).strip():
        try:
            return Answer.edit(parse(text))
        except InvalidArguments as error:
            _show(str(error))
    return None


def _read(question: str) -> str:
    print(question, end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    if not line:
        raise EOFError
    return line.strip()


def _show(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def _discard_typed_ahead() -> None:
    """A key pressed before the request was shown is no answer to it."""
    if sys.platform != "win32":
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
