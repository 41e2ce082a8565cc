"""Allowances, which stand in for approvals within a run.

Each call that asks comes with its scopes: the allowances that could be given for it. An allowance
covers a later call that has the same scope on offer, and asks for no new reason.
"""

from collections.abc import Mapping

from sandbox.approvals.binding import StoredRequest
from sandbox.approvals.people import Person
from sandbox.errors import ApprovalError
from sandbox.models import JsonObject
from sandbox.store import Entry, Store, allowances
from sandbox.store.records import Record, as_datetime
from sandbox.store.tokens import Tokens


class Allowances:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._tokens = Tokens(store)

    def in_force(self, run_id: str | None) -> list[Record]:
        records = self._unrevoked(run_id).values()
        return [each for each in records if not self.has_lapsed(each.body | {"time": each.time})]

    def has_lapsed(self, who: Person) -> bool:
        """Whether the approver's token has been revoked since they answered."""
        return self._tokens.is_revoked(who["approver"], who.get("token"), as_datetime(who["time"]))

    def of_tool(self, run_id: str, definition: str) -> list[Record]:
        return [each for each in self.in_force(run_id) if each.body["definition"] == definition]

    def grant(self, stored: StoredRequest, only: str, who: Person) -> list[Entry]:
        """The record of a new allowance, unless the run has it already."""
        request, row = stored.request, stored.row
        if only not in (offered := stored.content.scopes if row.edited is None else {}):
            if keys := ", ".join(map(repr, filter(None, offered))):
                raise ApprovalError(f"For {request.id}, an allowance can be narrowed to: {keys}.")
            if offered:
                raise ApprovalError(f"An allowance for {request.id} cannot be narrowed.")
            raise ApprovalError(f"Calls such as {request.id} can only be approved one by one.")
        for record in self.of_tool(row.run_id, request.definition):
            if covers(record.body["only"], record.body, {only: offered[only]}):
                return []
        body = {"id": id_of(stored), "definition": request.definition, "only": only}
        body |= {"call": row.fingerprint, **offered[only], **who}
        return [Entry("allowance", row.run_id, body, tool=request.tool)]

    def revocations(self, run_id: str, allowance_id: str, who: Person) -> list[Entry]:
        """For this allowance, and for the run's others that cover some of the same calls."""
        records = self._unrevoked(run_id)
        if (record := records.get(allowance_id)) is None:
            return []
        return [
            Entry("revocation", run_id, {"id": its_id, **who}, tool=other.tool)
            for its_id, other in records.items()
            if _overlap(record, other)
        ]

    def _unrevoked(self, run_id: str | None) -> dict[str, Record]:
        return allowances.unrevoked(self._store.read, run_id, self._store.is_intact)


def covers(only: str, allowed: JsonObject, offered: Mapping[str, JsonObject]) -> bool:
    return only in offered and set(offered[only]["why"]) <= set(allowed["why"])


def id_of(stored: StoredRequest) -> str:
    """That of the allowance that an approval of this request gives."""
    revision = stored.content.revision
    return stored.row.call_id.replace("call_", "allow_") + (f"_{revision}" if revision else "")


def _overlap(one: Record, other: Record) -> bool:
    wider, narrower = sorted((each.body.get("only", "") for each in (one, other)), key=len)
    shared = set(one.body["why"]) & set(other.body["why"])
    return one.tool == other.tool and bool(shared) and narrower.startswith(wider)
