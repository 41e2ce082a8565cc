"""Who gave an answer, how that is known, and whether they are the approvers that a rule asks for.

A person is a JSON object, as the log has it. Its `proof` is "token"; or "application", where
the application's own code gave the name; or "typed", where nobody checked it.
"""

import getpass
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from sandbox.approvals.values import Answer, NotCounted
from sandbox.models import JsonObject, Quorum
from sandbox.store.tokens import Token

Person = JsonObject


def person(
    by: str | None, token: Token | None, typed: bool = False, scrub: Callable[[str], str] = str
) -> Person:
    if token is not None:
        proved = {"approver": token.name, "proof": "token", "token": token.id}
        return proved | {"via": token.via} if token.via else proved
    if by:
        return {"approver": scrub(str(by))[:200], "proof": "typed" if typed else "application"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        return {"approver": getpass.getuser(), "proof": "typed"}
    return {"approver": "unnamed user", "proof": "typed"}


def author(answer: Answer, scrub: Callable[[str], str]) -> Person:
    groups = answer.token.groups if answer.token else answer.groups
    known = person(answer.by, answer.token, answer.typed, scrub)
    return (
        known | {"groups": [groups] if isinstance(groups, str) else [*groups]} if groups else known
    )


def same_name(one: str, other: str) -> bool:
    return _folded(one) == _folded(other)


def unmet(quorums: Sequence[Quorum], people: Iterable[Person]) -> list[Quorum]:
    counted = [each for each in people if _objection(quorums, each) is None]
    return [
        quorum
        for quorum in quorums
        if len({_folded(p["approver"]) for p in counted if _belongs(p, quorum)}) < quorum.count
    ]


def check_counts(quorums: Sequence[Quorum], earlier: Sequence[Person], new: Person) -> None:
    """Raises NotCounted unless this approval brings the request closer to running."""
    if not quorums:
        return
    name, wanted = new["approver"], unmet(quorums, earlier)
    if objection := _objection(quorums, new):
        raise NotCounted(objection)
    if any(same_name(name, each["approver"]) for each in earlier):
        raise NotCounted(f"{name} has approved this call already. It needs somebody else too.")
    if wanted and not any(_belongs(new, quorum) for quorum in wanted):
        groups = " or ".join(str(quorum.group) for quorum in wanted)
        raise NotCounted(f"This call needs an approver from {groups}, which {name} is not in.")


def counting(quorums: Sequence[Quorum], people: Iterable[Person]) -> list[Person]:
    """Those whose approval is of any use."""
    fit = (each for each in people if not quorums or _objection(quorums, each) is None)
    return [each for each in fit if not quorums or any(_belongs(each, q) for q in quorums)]


def describe(quorum: Quorum) -> str:
    text = "1 approver" if quorum.count == 1 else f"{quorum.count} different approvers"
    text += f" from {quorum.group}" if quorum.group else ""
    return text + (f", other than {', '.join(quorum.excluded)}." if quorum.excluded else ".")


def _objection(quorums: Sequence[Quorum], who: Person) -> str | None:
    name = who["approver"]
    if who.get("proof", "typed") == "typed":
        return (
            f"The policy says who must approve this call, and nothing proves the name {name}."
            " Answer with an approver's token."
        )
    if any(same_name(name, excluded) for quorum in quorums for excluded in quorum.excluded):
        return f"The policy does not let {name} approve this call."
    return None


def _belongs(who: Person, quorum: Quorum) -> bool:
    return quorum.group is None or quorum.group in who.get("groups", ())


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
