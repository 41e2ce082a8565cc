"""One conversation at the command line, from its flags to its exit code."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sandbox.agent import Agent, Reply, ReplyStatus
from sandbox.agent.history import History
from sandbox.approvals import ask_in_terminal
from sandbox.cli import model
from sandbox.cli.changes import offer_to_apply
from sandbox.cli.common import DEFAULT_POLICY, FAILED, WAITING, note
from sandbox.cli.progress import Progress
from sandbox.errors import ModelError
from sandbox.executor import Executor
from sandbox.models import JsonObject
from sandbox.run import Run

INTERRUPTED = 130

_ENDINGS = {
    ReplyStatus.DONE: (0, ""),
    ReplyStatus.PENDING: (WAITING, ""),
    ReplyStatus.STEP_LIMIT: (0, "The step limit was reached, so the work may be unfinished."),
    ReplyStatus.CUT_OFF: (FAILED, "The answer was cut off at the token limit."),
    ReplyStatus.REFUSED: (FAILED, "The model or its provider refused to answer."),
    ReplyStatus.STOPPED: (FAILED, "The run has been stopped with `sandbox stop`."),
}


@dataclass
class Conversation:
    executor: Executor
    agent: Agent
    progress: Progress
    settings: model.Settings
    context: JsonObject | None
    flags: dict[str, object]  # what another command needs in order to find this run
    wait: bool
    is_chat: bool
    run: Run | None

    def turn(self, prompt: str | None) -> int:
        """Let the agent work until it stops, say how it ended, and return the exit code."""
        if self.run is None:
            self.run, prompt = self.agent.start(prompt or "", context=self.context), None
            self.remember(self.run)
            note(f"Run {self.run.id}")
        hint = "" if self.is_chat else f" To carry on: {self.command('resume', self.run.id)}"
        try:
            reply = self._work(self.run, prompt)
        except ModelError as error:
            self.progress.end_text()
            note(f"error: {error}{hint}")
            return FAILED
        except KeyboardInterrupt:
            self.progress.end_text()
            note(f"Interrupted.{hint}")
            return INTERRUPTED
        self.progress.show(reply)
        code, remark = _ENDINGS[reply.status]
        if reply.pending:
            remark = f"Then carry on: {self.command('resume', self.run.id)}"
        note(remark or f"Tokens: {reply.tokens.input:,} in, {reply.tokens.output:,} out.")
        return code

    def _work(self, run: Run, prompt: str | None) -> Reply:
        reply = self.agent.resume(run, prompt)
        while reply.pending:
            for result in reply.pending:
                approve = self.command("approvals", "approve", result.id)
                note(f"{result.tool} waits for approval: {approve}")
            if len(reply.pending) > 1:
                together = self.command("approvals", "approve", reply.pending[0].id, "--all")
                note(f"To see and approve them together: {together}")
            if not self.wait:
                break
            run.wait()
            earlier, reply = reply.results, self.agent.resume(run)
            latest = {result.id: result for result in (*earlier, *reply.results)}
            reply = replace(reply, results=list(latest.values()))
        return reply

    def close_run(self, code: int = 0) -> int:
        """Ends its processes first, so that nothing changes while a person reads the changes."""
        if self.run:
            self.run.close()
            if self.executor.policy.workspace and code not in (WAITING, INTERRUPTED):
                offer_to_apply(self.run.changes)
        return code

    def remember(self, run: Run) -> None:
        run.transcript.append([{"kind": "cli", "settings": self.settings, "chat": self.is_chat}])

    def command(self, *words: str) -> str:
        flags = {k: v for k, v in self.flags.items() if words[0] == "resume" or k == "--store"}
        given = [part for flag, value in flags.items() if value for part in (flag, str(value))]
        return shlex.join(["sandbox", *words, *given])


@contextmanager
def open_conversation(
    run_id: str | None,
    prompt: str | None,
    *,
    policy: Path,
    store: str | None,
    isolation: str | None,
    context: JsonObject | None,
    stream: bool | None,
    wait: bool,
    as_json: bool,
    **given: Any,
) -> Iterator[Conversation]:
    if prompt is not None and not prompt.strip():
        raise model.wrong_usage("The prompt is empty. Leave it out for a chat.")
    given["options"] = model.parse_options(given.pop("option"))
    given["system"] = model.read_system(given.get("system"))
    approver = None if wait else ask_in_terminal
    with Executor(policy, approver=approver, store=store, isolation=isolation) as executor:
        run = executor.resume(run_id, context) if run_id else None
        stored: JsonObject = _stored(run) if run else {"settings": {}, "chat": True}
        # Only the `.env` beside the policy counts, since that one is out of every tool's reach.
        environment = executor.registry.secrets.variables
        settings = model.settle(given, stored["settings"], environment)
        stream = sys.stdout.isatty() if stream is None else stream
        progress = Progress(executor, live=stream, as_json=as_json)
        agent = model.make_agent(executor, settings, environment, stream=stream, listener=progress)
        flags: dict[str, object] = {
            "--policy": policy != DEFAULT_POLICY and policy,
            "--store": "URL" if store and "://" in store else store,  # it may hold a password
            "--isolation": isolation,
        }
        is_chat = prompt is None and stored["chat"]
        context = run.context if run else context
        conversation = Conversation(
            executor, agent, progress, settings, context, flags, wait, is_chat, run
        )
        if run:
            conversation.remember(run)
        yield conversation


def _stored(run: Run) -> JsonObject:
    """How the run was last used. One that a program started has only its API on record."""
    notes = [entry for entry in run.transcript.load() if entry.get("kind") == "cli"]
    return notes[-1] if notes else {"settings": {"api": History(run).api}, "chat": False}
