"""`sandbox approvals`: answer requests from any shell."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandbox.cli.common import JsonOption, StoreOption, note, say, say_json
from sandbox.cli.records import RunOption, brief, local_time, opened, table

if TYPE_CHECKING:
    from sandbox.approvals import ApprovalRequest, Approvals
    from sandbox.store import Store

TOKEN_VARIABLE = "SANDBOX_APPROVER_TOKEN"  # nosec B105

app = typer.Typer(help="List and answer the calls that wait for approval.", no_args_is_help=True)

CallId = Annotated[str, typer.Argument(help="The call's id, from `sandbox approvals list`.")]
ByOption = Annotated[
    str | None,
    typer.Option("--by", help=f"Your name in the log. Only {TOKEN_VARIABLE} proves one."),
]
BatchOption = Annotated[
    bool, typer.Option("--all", help="Also the other requests of the same reply.")
]


@app.command("list")
def list_requests(
    run: RunOption = None, store: StoreOption = None, as_json: JsonOption = False
) -> None:
    """The calls that wait for an answer, oldest first."""
    with _approvals(store) as (approvals, _):
        requests = approvals.list(run)
    if as_json:
        say_json([request.as_json() for request in requests])
    elif requests:
        rows = [(r.id, local_time(r.created), r.tool, brief(r.arguments)) for r in requests]
        table(("CALL", "ASKED", "TOOL", "ARGUMENTS"), rows)
    else:
        note("No call is waiting.")


@app.command()
def show(call_id: CallId, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """All of one request: arguments, diff, why it asks, and what the tool can touch."""
    from sandbox.approvals.terminal import describe

    with _approvals(store) as (approvals, _):
        request, others = approvals.get(call_id), _others(approvals, call_id)
    if as_json:
        say_json(request.as_json())
        return
    say(describe(request))
    say(f"Run: {request.run_id}\nStatus: {request.status}\nExpires: {local_time(request.expires)}")
    if request.scope:
        say(f"With --for-run, also allows: {request.scope}")
    for key, scope in request.scopes.items():
        say(f"With --only {shlex.quote(key)}, also allows: {scope}")
    if others:
        say(f"Of the same reply: {', '.join(each.id for each in others)}")


@app.command()
def approve(
    call_id: CallId,
    arguments: Annotated[
        str | None, typer.Option("--edit", help="Run with this JSON in place of all arguments.")
    ] = None,
    for_run: Annotated[
        bool, typer.Option("--for-run", help="Also allow such calls for the rest of the run.")
    ] = False,
    only: Annotated[
        str, typer.Option("--only", help="Narrow --for-run, with a key that `show` lists.")
    ] = "",
    together: BatchOption = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask to confirm.")] = False,
    by: ByOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Let a call run, once, when its run carries on."""
    from sandbox.approvals.terminal import describe

    if (for_run or only) and arguments is not None:
        raise typer.BadParameter("cannot be combined with --edit", param_hint="--for-run")
    with _approvals(store, by) as (approvals, who):
        request = approvals.get(call_id)
        others = _others(approvals, call_id) if together else []
        # What `show` printed a moment ago may not be all that this approves.
        news = [describe(each) for each in others]
        if request.void or (request.revision and arguments is None):
            news.insert(0, describe(request))
        if (for_run or only) and (scope := request.scopes.get(only) if only else request.scope):
            news.append(f"This allows: {scope}")
        for text in news:
            note(text)
        if news and not yes:
            typer.confirm("Allow that?", abort=True, err=True)
        how = who | {"revision": request.revision, "also": [each.id for each in others]}
        if arguments is None:
            answered = approvals.approve(call_id, for_run=for_run or bool(only), only=only, **how)
        else:
            answered = approvals.edit(call_id, arguments, **how)
        _report(answered, as_json)
        for each in approvals.list(ids=[each.id for each in others]) if not as_json else ():
            _report(each, as_json)


@app.command()
def reject(
    call_id: CallId,
    reason: Annotated[str, typer.Option("--reason", help="The model reads it.")] = "",
    together: BatchOption = False,
    by: ByOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Refuse a call."""
    with _approvals(store, by) as (approvals, who):
        also = [each.id for each in _others(approvals, call_id)] if together else []
        _report(approvals.reject(call_id, reason, also=also, **who), as_json)


@app.command()
def withdraw(
    call_id: CallId, by: ByOption = None, store: StoreOption = None, as_json: JsonOption = False
) -> None:
    """Take back an approval that has not been used. The request then waits again."""
    with _approvals(store, by) as (approvals, who):
        _report(approvals.withdraw(call_id, **who), as_json)


@app.command()
def allowances(
    run: RunOption = None, store: StoreOption = None, as_json: JsonOption = False
) -> None:
    """What has been allowed for the rest of a run."""
    with _approvals(store) as (approvals, _):
        found = approvals.allowances(run)
    if as_json:
        say_json([allowance.as_json() for allowance in found])
        return
    for each in found:
        say(f"{each.id}  {each.run_id}  by {each.by}, {local_time(each.created)}\n{each.scope}\n")
    if not found:
        note("No allowance is in force.")


@app.command()
def revoke(
    allowance_id: Annotated[str, typer.Argument(help="From `sandbox approvals allowances`.")],
    by: ByOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """End an allowance, so that such calls ask again."""
    with _approvals(store, by) as (approvals, who):
        allowance = approvals.revoke(allowance_id, **who)
    if as_json:
        say_json(allowance.as_json())
    else:
        say(f"Revoked {allowance.id}: calls of {allowance.tool} ask again.")


def identity(store: Store, by: str | None) -> dict[str, Any]:
    """Who is acting. Only a token proves it: anybody can type a name."""
    from sandbox.errors import SandboxError
    from sandbox.store.tokens import Role, Tokens

    if not (secret := os.environ.get(TOKEN_VARIABLE, "").strip()):
        return {"by": by, "typed": True}
    if (token := Tokens(store).find(secret)) is None or token.role is not Role.APPROVER:
        raise SandboxError(f"{TOKEN_VARIABLE} is not the token of an approver of this store.")
    if by not in (None, token.name):
        raise typer.BadParameter(f"{TOKEN_VARIABLE} is {token.name}'s", param_hint="--by")
    return {"token": token}


@contextmanager
def _approvals(
    location: str | None, by: str | None = None
) -> Iterator[tuple[Approvals, dict[str, Any]]]:
    from sandbox.approvals import Approvals

    with opened(location) as store:
        who = identity(store, by)
        yield Approvals(store, who["token"].context if "token" in who else None), who


def _others(approvals: Approvals, call_id: str) -> list[ApprovalRequest]:
    return [each for each in approvals.batch(call_id) if each.id != call_id]


def _report(request: ApprovalRequest, as_json: bool) -> None:
    if as_json:
        say_json(request.as_json())
        return
    say(f"{request.status.capitalize()} {request.id}: {request.tool} in {request.run_id}")
    for need in request.needs if request.status == "pending" else ():
        say(f"It needs {need} So far: {', '.join(request.approvals) or 'nobody'}.")
