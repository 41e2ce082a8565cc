"""The hosts that `request_access` opens for a run. Each is an allowance, so it can be revoked."""

from contextlib import suppress
from ipaddress import ip_address

from sandbox.approvals.allowances import Allowances
from sandbox.errors import InvalidArguments
from sandbox.gate.states import Judged
from sandbox.grants import Destination
from sandbox.policy.addresses import destination
from sandbox.registry import Registry
from sandbox.store import Entry
from sandbox.tools.builtin.catalog import facts_of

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


def tools_with_hosts(registry: Registry) -> list[str]:
    """The tools to which `request_access` opens hosts."""
    facts = {name: facts_of(offer.builtin) for name, offer in registry.offers.items()}
    can_open = any(offer.builtin == TOOL for offer in registry.offers.values())
    return [name for name, f in facts.items() if can_open and (f.runs_code or f.checks_hosts)]


def reach(state: Judged, registry: Registry) -> list[str]:
    """What the call can touch, with the hosts that it opens or that are open to it."""
    if state.offer.builtin == TOOL:
        host, tools = state.call.arguments["host"], ", ".join(tools_with_hosts(registry))
        return [f"opens {host} to {tools or 'no tool'}, which can send it all that they can read"]
    hosts = (f"connects to {host}, opened for this run" for host in state.scope.opened_hosts)
    return [*hosts, *state.offer.reach()]
