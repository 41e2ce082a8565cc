"""The hosts that `request_access` opens for a run. Each is an allowance, so it can be revoked."""

from contextlib import suppress
from ipaddress import ip_address

from sandbox.approvals.allowances import Allowances
from sandbox.errors import InvalidArguments
from sandbox.gate.states import Judged
from sandbox.grants import Destination
from sandbox.policy.addresses import destination
from sandbox.store import Entry

TOOL = "request_access"


def wanted(written: str) -> Destination:
    """Takes only the one plain spelling, so that rules and the approver see what will open."""
    try:
        found = destination(written)
    except ValueError:
        raise InvalidArguments(
            "host: give one name, such as pypi.org, with no scheme or path."
        ) from None
    if found.host.startswith("*"):
        raise InvalidArguments("host: give one name, not a pattern.")
    if written != str(found):
        raise InvalidArguments(f"host: write it as {found}.")
    is_local = found.host == "localhost"
    with suppress(ValueError):
        address = ip_address(found.host)
        is_local = address.is_loopback
        if not is_local:
            raise InvalidArguments("host: give a name, not an address. Only a policy can list one.")
    if is_local and len(found.ports) > 1:
        raise InvalidArguments(f"host: give the port too, as in {found}:8000.")
    return found


def opening(state: Judged) -> Entry:
    """To be written with the start of a `request_access` call."""
    host = state.call.arguments["host"]
    who = state.approval.approvals[-1] if state.approval else {"approver": "the policy"}
    scope = f"Commands, code and requests of this run may connect to {host}."
    body = {**who, "id": state.id.replace("call_", "allow_"), "definition": TOOL, "scope": scope}
    body |= {"only": f"host:{host}", "why": [TOOL]}
    body.pop("time", None)
    return Entry("allowance", state.run.id, body, tool=state.call.tool)


def opened(allowances: Allowances, run_id: str) -> tuple[Destination, ...]:
    hosts = {record.body["only"] for record in allowances.of_tool(run_id, TOOL)}
    return tuple(destination(host.removeprefix("host:")) for host in sorted(hosts))
