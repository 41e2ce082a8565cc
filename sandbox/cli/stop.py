"""`sandbox stop`: halt calls on every replica that shares the store."""

from typing import Annotated, Any

import typer

from sandbox.cli.approvals import ByOption, identity
from sandbox.cli.common import JsonOption, StoreOption, note, parse_context, say, say_json
from sandbox.cli.records import local_time, opened, table


def stop(
    run_id: Annotated[str | None, typer.Option("--run", help="The calls of this run.")] = None,
    tool: Annotated[str | None, typer.Option("--tool", help="The calls of this tool.")] = None,
    context: Annotated[
        str | None, typer.Option("--context", help='Of runs such as \'{"tenant": "acme"}\'.')
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every call.")] = False,
    lift: Annotated[bool, typer.Option("--lift", help="End the stop with these options.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="Show the stops in force.")] = False,
    reason: Annotated[str, typer.Option("--reason", help="For the log.")] = "",
    by: ByOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """End running calls, and refuse further ones until the stop is lifted."""
    from sandbox.approvals import Stops

    given = {"run_id": run_id, "tool": tool, "context": parse_context(context)}
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if bool(chosen) + everything + listing != 1:
        raise typer.BadParameter("Give --run, --tool or --context; or else --all, or --list.")
    with opened(store) as where:
        who = identity(where, by)
        stops = Stops(where, who["token"].context if "token" in who else None)
        if listing:
            found = stops.list()
        else:
            found = (
                stops.lift(**chosen, **who)
                if lift
                else [stops.stop(reason=reason, **chosen, **who)]
            )
        remaining = len(stops.list())
    if as_json:
        say_json([each.as_json() for each in found])
    elif not found:
        note("No stop is in force.")
    elif listing:
        rows = [(s.id, local_time(s.created), s.by, str(s), s.reason) for s in found]
        table(("STOP", "SINCE", "BY", "STOPS", "REASON"), rows)
    elif lift:
        say(f"Lifted the stop of {found[0]}.")
        if remaining:
            note("Other stops are still in force. See `sandbox stop --list`.")
    else:
        say(f"Stopped {found[0]}. To end that, repeat this command with --lift.")
