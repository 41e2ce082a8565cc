"""Asking the person at the terminal."""

import json
import sys
import threading
from collections.abc import Sequence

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
        # The reply's later requests are shown with its first, and then each in its own turn.
        others = request.following if request.batch == request.id else ()
        for number, each in enumerate((request, *others), 1):
            place = f" ({number} of {len(others) + 1})" if others else ""
            _show(f"\nApproval needed{place}\n{describe(each)}")
        if request.needs:
            _show("This prompt cannot prove who you are, so the call waits for its approvers.")
            return Answer.later()
        try:
            while (answer := _ask(request, others)) is None:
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
    if request.returned:
        lines.append(f"Edit sent back: {one_line(request.returned.error)}")
    if request.edited_by:
        lines.append(f"Edited by: {one_line(request.edited_by)}")
    lines += [f"Needs: {one_line(need)}" for need in request.needs]
    if request.approvals:
        lines.append(f"Approved by: {one_line(', '.join(request.approvals))}")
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


def _ask(request: ApprovalRequest, others: Sequence[ApprovalRequest]) -> Answer | None:
    """None asks again."""
    allow = ", [a]llow for this run" if request.scope or request.scopes else ""
    question = f"Run it? [y]es, [N]o, [r]eject with a reason, [e]dit{allow}"
    if others:
        question = question.replace("it?", "the first?")
        question += (
            f"\nOr, for all {len(others) + 1} together: [all] runs them, [none] rejects them"
        )
    choice = _read(f"{question}: ").lower()
    if choice in ("y", "yes"):
        return Answer.approve()
    if choice in ("", "n", "no"):
        return Answer.reject()
    if choice in ("all", "none") and others:
        also = [each.id for each in others]
        return Answer.approve(also=also) if choice == "all" else Answer.reject(also=also)
    if choice in ("r", "reject"):
        return Answer.reject(_read("Reason, for the model: ")[:1000])
    if choice in ("e", "edit"):
        return _edit(request)
    return _allow(request) if choice in ("a", "allow") and allow else None


def _allow(request: ApprovalRequest) -> Answer | None:
    numbered = {str(number): key for number, key in enumerate(request.scopes, 1)}
    choices = {"y": "", "yes": ""} if request.scope else {}
    if request.scope:
        _show(f"This allows: {request.scope}")
    for number, key in numbered.items():
        _show(f"[{number}] Only this: {request.scopes[key]}")
    hint = "/".join(["y"] * bool(request.scope) + [*numbered, "N"])
    only = (choices | numbered).get(_read(f"Allow that? [{hint}] ").lower())
    return None if only is None else Answer.approve(for_run=True, only=only)


def _edit(request: ApprovalRequest) -> Answer | None:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    from sandbox.tools.arguments import parse

    _show("Edit the arguments, then press Enter to run the call. An empty line goes back.")
    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
    arguments = request.returned.arguments if request.returned else request.arguments
    plain = json.dumps(arguments, ensure_ascii=False)
    text = plain if visible(plain) == plain else json.dumps(arguments)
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
