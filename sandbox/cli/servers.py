"""`sandbox servers`, which reviews the tools of a policy's MCP servers, and signs in to them."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandbox.cli.common import (
    DEFAULT_POLICY,
    FAILED,
    IsolationOption,
    JsonOption,
    PolicyOption,
    StoreOption,
    note,
    say,
    say_json,
)
from sandbox.errors import PolicyError, SandboxError
from sandbox.text import did_you_mean, one_line

if TYPE_CHECKING:
    from sandbox.mcp.catalog import Catalog
    from sandbox.mcp.oauth import Login
    from sandbox.registry.served import Served

Row = dict[str, Any]
ServerArgument = Annotated[str, typer.Argument(help="Its name in the policy.")]

_HELD_BACK = ("changed", "gone", "added")

app = typer.Typer(help="Review a policy's MCP servers, and sign in to them.", no_args_is_help=True)


@app.command("list")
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
            rows += ({"server": name, **row} for row in _compare(served.catalog))
        except PolicyError as error:
            note(f"error: {error}")
            failed = True
    changed = [row for row in rows if row["state"] in _HELD_BACK]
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


@app.command()
def accept(
    server: ServerArgument,
    tools: Annotated[list[str] | None, typer.Argument(help="Else, all that changed.")] = None,
    policy: PolicyOption = DEFAULT_POLICY,
    store: StoreOption = None,
    isolation: IsolationOption = None,
    yes: Annotated[bool, typer.Option("--yes", help="Accept without being asked.")] = False,
) -> None:
    """Show how a server's tools have changed, and pin each one that you accept."""
    catalog = _server(server, policy, store, isolation).catalog
    rows = {row["tool"]: row for row in _compare(catalog) if row["state"] != "unlisted"}
    for name in sorted(set(tools or ()) - rows.keys()):
        raise typer.BadParameter(f"{server} offers no {name!r}.{did_you_mean(name, rows)}")
    changed = [name for name in tools or rows if rows[name]["state"] in _HELD_BACK]
    accepted = 0
    for name in changed:
        try:
            pin = catalog.acceptance(name)
        except PolicyError as error:
            note(f"error: {error}")
            continue
        say(_difference(rows[name]))
        if yes or typer.confirm(f"Accept this change to {one_line(name)}?", err=True):
            pin()
            accepted += 1
            note(f"Accepted {name}. A running program uses it after its next start or reload.")
    if not changed:
        note("Nothing has changed.")
    raise typer.Exit(FAILED if accepted < len(changed) else 0)


@app.command()
def login(
    server: ServerArgument, policy: PolicyOption = DEFAULT_POLICY, store: StoreOption = None
) -> None:
    """Sign in to a server at a URL with OAuth, in your browser."""
    _login(server, policy, store).sign_in(lambda url: note(f"To sign in, open {url}"))
    note(f"Signed in to {server}. Every run of this policy now calls it as you.")


@app.command()
def logout(
    server: ServerArgument, policy: PolicyOption = DEFAULT_POLICY, store: StoreOption = None
) -> None:
    """Forget a server's OAuth tokens, and ask their issuer to revoke them."""
    is_revoked = _login(server, policy, store).sign_out()
    note(f"Signed out of {server}. {'Its tokens were' if is_revoked else 'No token was'} revoked.")


def _login(name: str, path: Path, store: str | None) -> Login:
    from sandbox.mcp.setup import missing_sdk

    if advice := missing_sdk():
        raise SandboxError(advice)
    if found := _server(name, path, store, None).login:
        return found
    raise typer.BadParameter(f"OAuth needs a `url` and no Authorization header, unlike {name}.")


def _server(name: str, path: Path, store: str | None, isolation: str | None) -> Served:
    servers = _servers(path, store, isolation)
    if name not in servers:
        raise typer.BadParameter(f"The policy has no server {name!r}.{did_you_mean(name, servers)}")
    return servers[name]


def _servers(path: Path, store: str | None, isolation: str | None) -> dict[str, Served]:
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


def _compare(catalog: Catalog) -> Iterator[Row]:
    from sandbox.mcp.pins import spelled

    named, known = catalog.named, catalog.pins.names()
    for name in dict.fromkeys([*named, *filter(catalog.matched, known or ()), *catalog.present]):
        pinned, present = catalog.pins.get(name) if name else None, catalog.present.get(name)
        if name not in named and not catalog.matched(name):
            state = "unlisted"
        elif present is None:
            state = "gone"
        elif name not in named and name not in (known or ()) and catalog.flaw(name):
            state = "unusable"
        elif name not in named and known is not None and name not in known:
            state, pinned = "added", None
        elif not pinned:
            state = "new"
        else:
            state = "pinned" if spelled(pinned) == spelled(present) else "changed"
        yield {"tool": name, "state": state, "pinned": pinned, "present": present}


def _difference(row: Row) -> str:
    from sandbox.mcp.pins import spelled
    from sandbox.workspace.diff import unified

    if row["present"] is None:
        return f"The server no longer has the tool {row['tool']}."
    sides = (spelled(row[side]) + "\n" if row[side] else "" for side in ("pinned", "present"))
    return unified(row["tool"], *sides)
