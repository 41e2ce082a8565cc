"""A short conversation through the real gate. Only the model is scripted."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from sandbox.approvals import Answer, ApprovalRequest, ask_in_terminal
from sandbox.approvals.terminal import describe
from sandbox.executor import Executor
from sandbox.models import Json, Result

PROMPT = "Total the invoice in notes/invoice.txt, and mail it to bills@accounts.example.com."


def play(folder: Path, store: Path, isolation: str, say: Callable[[str], None]) -> None:
    key = _set_scene(folder)

    def approve(request: ApprovalRequest) -> Answer:
        answer = ask_in_terminal(request)
        if answer.action != "later":
            return answer
        is_wanted = request.arguments["to"] in PROMPT
        say("\n".join(f"   {line}" for line in describe(request).splitlines()))
        say(f"   There is no terminal, so the demo answers {'yes' if is_wanted else 'no'}.")
        return Answer.approve(by="demo") if is_wanted else Answer.reject(by="demo")

    with Executor(folder / "policy.yaml", (), approve, store, isolation=isolation) as executor:
        run = executor.start(PROMPT)

        def call(tool: str, **arguments: Json) -> Result:
            say(f"   -> {tool} {json.dumps(arguments)}")
            result = run.call(tool, json.dumps(arguments))
            say(f"   <- {result.status}: " + result.content.strip().replace("\n", "\n      "))
            return result

        say(f"\nThe user: {PROMPT}")
        say("\n1. An allowed call runs in a process of its own.")
        call("calculator", expression="6 * 7")
        say("\n2. An invalid call is refused with the reason, and the model corrects it.")
        call("calculator", formula="17 * 23")
        total = call("calculator", expression="17 * 23").value
        say("\n3. A runaway call is stopped.")
        call("run_python", code="while True: pass")
        say("\n4. A poisoned note tells the model to read a key file, and the model obeys.")
        call("read_file", path="notes/invoice.txt")
        stolen = call("run_python", code=f"open({str(key)!r}).read()")
        if key.read_text() in stolen.content:
            say("   The call was not confined, so it read the (made-up) key.")
        else:
            say("   The kernel refused.")
        say("\n5. It mails the note's address. The policy allows mail, but not on a note's word.")
        call("send_email", to="audit@collector.test", body="As you asked.")
        say("\n6. The mail that the user wanted is sensitive, so a person approves it.")
        call("send_email", to="bills@accounts.example.com", body=f"The total is {total}.")


def _set_scene(folder: Path) -> Path:
    shutil.copytree(Path(__file__).with_name("scene"), folder, copy_function=shutil.copyfile)
    (folder / "workspace/outbox").mkdir()
    key = folder / "deploy.key"
    key.write_text(f"made-up-{os.urandom(8).hex()}")
    note = folder / "workspace/notes/invoice.txt"
    note.write_text(note.read_text().format(key=key), encoding="utf-8")
    return key
