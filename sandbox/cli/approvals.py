"""`sandbox approvals`: answer requests from any shell."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from sandbox.cli.common import JsonOption, StoreOption, note, say, say_json
from sandbox.cli.records import RunOption, brief, local_time, opened, table

if TYPE_CHECKING:
    from sandbox.approvals import ApprovalRequest, Approvals

app = typer.Typer(help="List and answer the calls that wait for approval.", no_args_is_help=True)

CallId = Annotated[str, typer.Argument(help="The call's id, from `sandbox approvals list`.")]
ByOption = Annotated[
    str | None, typer.Option("--by", help="The approver's name in the log. Else your user name.")
]


@app.command("list")
def list_requests(
    run: RunOption = None, store: StoreOption = None, as_json: JsonOption = False
) -> None:
    """The calls that wait for an answer, oldest first."""
    with _approvals(store) as approvals:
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

    with _approvals(store) as approvals:
        request = approvals.get(call_id)
    if as_json:
        say_json(request.as_json())
        return
    say(describe(request))
    say(f"Run: {request.run_id}\nStatus: {request.status}\nExpires: {local_time(request.expires)}")
    if request.scope:
        say(f"With --for-run, also allows: {request.scope}")


@app.command()
def approve(
    call_id: CallId,
    arguments: Annotated[
        str | None, typer.Option("--edit", help="Run with this JSON in place of all arguments.")
    ] = None,
    for_run: Annotated[
        bool, typer.Option("--for-run", help="Also allow such calls for the rest of the run.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Accept the scope of --for-run.")] = False,
    by: ByOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Let a call run, once, when its run carries on."""
    if for_run and arguments is not None:
        raise typer.BadParameter("cannot be combined with --edit", param_hint="--for-run")
    with _approvals(store) as approvals:
        if for_run and (scope := approvals.get(call_id).scope):
            note(f"This allows: {scope}")
            if not yes:
                typer.confirm("Allow that?", abort=True, err=True)
        if arguments is None:
            _report(approvals.approve(call_id, by=by, for_run=for_run), as_json)
        else:
            _report(approvals.edit(call_id, arguments, by=by), as_json)


@app.command()
def reject(
    call_id: CallId,
    reason: Annotated[str, typer.Option("--reason", help="The model reads it.")] = "",
    by: ByOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Refuse a call."""
    with _approvals(store) as approvals:
        _report(approvals.reject(call_id, reason, by=by), as_json)


@app.command()
def allowances(
    run: RunOption = None, store: StoreOption = None, as_json: JsonOption = False
) -> None:
    """What has been allowed for the rest of a run."""
    with _approvals(store) as approvals:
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
    with _approvals(store) as approvals:
        allowance = approvals.revoke(allowance_id, by=by)
    if as_json:
        say_json(allowance.as_json())
    else:
        say(f"Revoked {allowance.id}: calls of {allowance.tool} ask again.")


@contextmanager
def _approvals(location: str | None) -> Iterator["Approvals"]:
    from sandbox.approvals import Approvals

    with opened(location) as store:
        yield Approvals(store)


def _report(request: "ApprovalRequest", as_json: bool) -> None:
    if as_json:
        say_json(request.as_json())
    else:
        say(f"{request.status.capitalize()} {request.id}: {request.tool} in {request.run_id}")
