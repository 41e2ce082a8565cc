"""`sandbox mcp`, which offers a policy's tools, and `sandbox servers`, for those that it uses."""

import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandbox.cli.common import (
    DEFAULT_POLICY,
    FAILED,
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
from sandbox.errors import PolicyError, SandboxError
from sandbox.text import did_you_mean, one_line

if TYPE_CHECKING:
    from sandbox.registry.served import Served

Row = dict[str, Any]

WAIT = 45.0  # seconds; the TypeScript SDK's clients give up on a call after 60

servers_app = typer.Typer(help="Review the tools of a policy's MCP servers.", no_args_is_help=True)


def mcp(
    policy: PolicyOption = DEFAULT_POLICY,
    store: StoreOption = None,
    context: ContextOption = None,
    isolation: IsolationOption = None,
    wait: Annotated[
        float, typer.Option(min=0, max=86_400, help="Seconds that a call waits for its approval.")
    ] = WAIT,
    untrusted: Annotated[
        bool,
        typer.Option(
            "--untrusted/--trusted", help="Whether the client reads outside text by other means."
        ),
    ] = True,
) -> None:
    """Offer the policy's tools to an MCP client, over standard input and output."""
    from sandbox.mcp.setup import missing_sdk

    if advice := missing_sdk():
        raise SandboxError(advice)
    from sandbox.executor import Executor
    from sandbox.mcp.server import claim_standard_streams, make_server, serve

    known = parse_context(context)
    # Python's own handler would wait for the client's next line. Workers end with this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with (
        claim_standard_streams() as wire,
        Executor(policy, store=store, isolation=isolation) as executor,
    ):
        run = executor.start(context=known)
        if untrusted:
            run.add_untrusted("[whatever the MCP client reads by other means]")
        note(f"Offering {len(executor.schemas())} tools over MCP, as run {run.id}.")
        serve(make_server(executor, run, wait), wire)


@servers_app.command("list")
def list_tools(
    policy: PolicyOption = DEFAULT_POLICY,
    store: StoreOption = None,
    isolation: IsolationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start each server, and compare its tools with their pins. Exits 1 if one is held back."""
    rows: list[Row] = []
    failed = False
    for name, served in _servers(policy, store, isolation).items():
        try:
            rows += ({"server": name, **row} for row in _compare(served))
        except PolicyError as error:
            note(f"error: {error}")
            failed = True
    changed = [row for row in rows if row["state"] in ("changed", "gone")]
    if as_json:
        say_json(rows)
    else:
        for row in rows:
            say(one_line(f"{row['server']}  {row['state']:<8}  {row['tool']}"))
        for row in changed:
            say(f"\n{_difference(row)}")
    if changed:
        note("These are held back. To let a change through: sandbox servers accept SERVER [TOOL]")
    raise typer.Exit(FAILED if changed or failed else 0)


@servers_app.command()
def accept(
    server: Annotated[str, typer.Argument(help="Its name in the policy.")],
    tools: Annotated[list[str] | None, typer.Argument(help="Else, all that changed.")] = None,
    policy: PolicyOption = DEFAULT_POLICY,
    store: StoreOption = None,
    isolation: IsolationOption = None,
    yes: Annotated[bool, typer.Option("--yes", help="Accept without being asked.")] = False,
) -> None:
    """Show how a server's tools have changed, and pin each one that you accept."""
    servers = _servers(policy, store, isolation)
    if (served := servers.get(server)) is None:
        hint = did_you_mean(server, servers)
        raise typer.BadParameter(f"The policy has no server {server!r}.{hint}")
    listed = {tool.use: tool for tool in served.tools}
    for name in sorted(set(tools or ()) - listed.keys()):
        raise typer.BadParameter(f"{server} offers no {name!r}.{did_you_mean(name, listed)}")
    rows = [row for row in _compare(served) if row["tool"] in (tools or listed)]
    changed = [row for row in rows if row["state"] in ("changed", "gone")]
    accepted = 0
    for row in changed:
        name = row["tool"]
        try:
            definition = served.usable(listed[name])
        except PolicyError as error:
            note(f"error: {error}")
            continue
        say(_difference(row))
        if yes or typer.confirm(f"Accept this change to {one_line(name)}?", err=True):
            served.pins.put(name, definition, replaces=True)
            accepted += 1
            note(f"Accepted {name}. A program that is running uses it after its next start.")
    if not changed:
        note("Nothing has changed.")
    raise typer.Exit(FAILED if accepted < len(changed) else 0)


def _servers(path: Path, store: str | None, isolation: str | None) -> dict[str, "Served"]:
    """Not a registry, which needs the application's own tools, and would pin what it finds."""
    from sandbox.policy import load_policy
    from sandbox.registry.resolver import GrantResolver
    from sandbox.registry.served import Served
    from sandbox.store import open_store

    policy = load_policy(path)
    if not policy.servers:
        note("The policy has no `servers:`.")
    with open_store(store) as opened:
        resolver = GrantResolver(policy, (), opened.protected, isolation)
    return {name: Served(resolver, name) for name in policy.servers}


def _compare(served: "Served") -> Iterator[Row]:
    from sandbox.mcp.pins import spelled

    listed = dict.fromkeys(tool.use for tool in served.tools)
    for name in listed | served.present:
        pinned, present = served.pins.get(name), served.present.get(name)
        if name not in listed:
            state = "unlisted"
        elif present is None:
            state = "gone"
        elif pinned is None:
            state = "new"
        else:
            state = "pinned" if spelled(pinned) == spelled(present) else "changed"
        yield {"tool": name, "state": state, "pinned": pinned, "present": present}


def _difference(row: Row) -> str:
    from sandbox.approvals.diff import unified
    from sandbox.mcp.pins import spelled

    if row["present"] is None:
        return f"The server has no tool {row['tool']}. Remove it from the policy."
    return unified(row["tool"], *(spelled(row[side]) + "\n" for side in ("pinned", "present")))
