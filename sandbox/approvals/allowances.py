"""What "allow such calls for this run" covers."""

from collections.abc import Iterable

from sandbox.approvals.values import Allowance, describe_scope
from sandbox.store.records import Record


def from_record(record: Record) -> Allowance:
    body, tool = record.body, record.tool
    why, by = tuple(body["why"]), body["approver"]
    scope = describe_scope(tool, why)
    return Allowance(
        body["id"], record.run_id, tool, body["definition"], why, scope, by, record.when
    )


def covers(allowance: Record, tool: str, definition: str, why: Iterable[str]) -> bool:
    same_tool = (allowance.tool, allowance.body["definition"]) == (tool, definition)
    return same_tool and set(why) <= set(allowance.body["why"])


def overlap(one: Record, other: Record) -> bool:
    """Whether some call is covered by both."""
    return one.tool == other.tool and not set(one.body["why"]).isdisjoint(other.body["why"])
