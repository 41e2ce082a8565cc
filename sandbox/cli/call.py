"""`sandbox call`: one call through the whole gate, with no model."""

import sys
from typing import Annotated

import typer

from sandbox.cli.common import (
    DEFAULT_POLICY,
    FAILED,
    WAITING,
    ContextOption,
    IsolationOption,
    JsonOption,
    PolicyOption,
    StoreOption,
    note,
    parse_context,
    say,
    say_json,
)


def call(
    tool: Annotated[str, typer.Argument(help="The tool's name in the policy.")],
    arguments: Annotated[str, typer.Argument(help="A JSON object, or - to read one.")] = "{}",
    run_id: Annotated[
        str | None, typer.Option("--run", help="Call within this run, as after an approval.")
    ] = None,
    context: ContextOption = None,
    policy: PolicyOption = DEFAULT_POLICY,
    store: StoreOption = None,
    isolation: IsolationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make one tool call, as a model would."""
    from dataclasses import asdict

    from sandbox.approvals import ask_in_terminal
    from sandbox.executor import Executor
    from sandbox.models import Status
    from sandbox.tools.arguments import MAX_SIZE

    known = parse_context(context)
    if arguments == "-":
        data = sys.stdin.buffer.read(4 * MAX_SIZE + 4)
        arguments = data.decode("utf-8-sig", "surrogateescape")
    with Executor(policy, approver=ask_in_terminal, store=store, isolation=isolation) as executor:
        run = executor.resume(run_id, known) if run_id else executor.start(context=known)
        result = run.call(tool, arguments)
    if as_json:
        say_json({**asdict(result), "run_id": run.id})
    elif result.status is Status.OK:
        say(result.content)
    else:
        note(f"{result.status}: {result.content}")
    if not as_json and executor.policy.workspace and run.changes.exists():
        note(f"This run has a private copy. See: sandbox changes show {run.id}")
    if result.status is Status.PENDING:
        same_store = " (and the same --store)" if store else ""  # a URL may hold a password
        note(f"Answer it with: sandbox approvals approve {result.id}{same_store}")
        note(f"Then repeat this command with: --run {run.id}")
        raise typer.Exit(WAITING)
    if result.status is not Status.OK:
        raise typer.Exit(FAILED)
