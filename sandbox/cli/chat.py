"""The chat that `sandbox run` opens when it has no prompt."""

import sys
from collections.abc import Callable, Iterator

from sandbox.agent.history import History
from sandbox.agent.tidy import text_of
from sandbox.cli.common import WAITING, note, say
from sandbox.cli.conversation import INTERRUPTED, Conversation
from sandbox.cli.model import wrong_usage
from sandbox.text import did_you_mean, one_line

HELP = "/tools lists the tools, /history shows the conversation, /new starts another, /exit ends."


def chat(conversation: Conversation) -> int:
    """At a terminal, a failure or Ctrl-C ends one turn. In a script it ends the chat."""
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        note(HELP)
    for prompt in _prompts(conversation, _typed() if at_terminal else _piped()):
        code = conversation.turn(prompt)
        if code == WAITING or (code and not at_terminal):
            return code
        if code == INTERRUPTED and conversation.run:
            conversation.agent.drop_calls(conversation.run)
    if conversation.run:
        note(f"To carry on: {conversation.command('resume', conversation.run.id)}")
    return 0


def _prompts(conversation: Conversation, lines: Iterator[str]) -> Iterator[str | None]:
    if conversation.run:
        yield None  # finish what was under way
    for line in filter(None, map(str.strip, lines)):
        if line in ("/exit", "/quit"):
            return
        if line in _COMMANDS:
            _COMMANDS[line](conversation)
        elif line.startswith("/") and line[1:].isalpha():
            note(f"There is no {line}.{did_you_mean(line, _COMMANDS)} {HELP}")
        else:
            yield line


def _piped() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise wrong_usage(f"Line {number} of the input is not UTF-8 text.") from None


def _typed() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession("> ", output=create_output(sys.stderr))
    while True:
        try:
            yield session.prompt()
        except EOFError, KeyboardInterrupt:
            return


def _show_tools(conversation: Conversation) -> None:
    for offer in conversation.executor.registry.offers.values():
        summary = offer.description.partition("\n")[0]
        say(f"{offer.name}: {one_line(summary)}")
        for line in offer.reach():
            say(f"    {line}")


def _show_history(conversation: Conversation) -> None:
    for entry in History(conversation.run).entries if conversation.run else ():
        if entry["kind"] != "step":
            for item in entry["items"]:
                speaker = "tool" if entry["kind"] == "answers" else item["role"]
                _say_turn(speaker, text_of(item.get("content", item.get("output"))))
            continue
        if entry["text"]:
            _say_turn("assistant", entry["text"])
        for call in entry["calls"]:
            _say_turn("call", f"{call['name']} {call['arguments']}")


def _say_turn(speaker: str, text: str) -> None:
    """Indented, so that no text can pass for another speaker's turn."""
    say(f"{speaker}: " + text.replace("\n", "\n    "))


def _start_anew(conversation: Conversation) -> None:
    conversation.close_run()
    conversation.run = None
    note("A new conversation.")


_COMMANDS: dict[str, Callable[[Conversation], None]] = {
    "/tools": _show_tools,
    "/history": _show_history,
    "/new": _start_anew,
    "/help": lambda _: note(HELP),
}
