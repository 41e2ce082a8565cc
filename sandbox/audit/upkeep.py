"""Erasing, pruning and rotating the key. Each is a signed record, which names who did it."""

import getpass
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from sandbox.audit.verify import Progress, verify
from sandbox.errors import AuditError
from sandbox.models import Json
from sandbox.store import Store
from sandbox.store.records import as_moment

if TYPE_CHECKING:
    from sandbox.store.erasure import Erased
    from sandbox.store.pruning import Pruned


def erase(
    store: Store,
    *,
    run_id: str | None = None,
    context: Mapping[str, Json] | None = None,
    by: str | None = None,
) -> Erased:
    """Remove the content of one run, or of all whose context has these entries."""
    from sandbox.store import erasure

    return erasure.erase(store, operator(by), run_id, context)


def prune(
    store: Store, before: datetime, *, by: str | None = None, progress: Progress | None = None
) -> Pruned:
    """Remove what is older than `before`."""
    from sandbox.store import pruning

    if before.astimezone(UTC) > datetime.now(UTC):
        raise AuditError(f"{before:%Y-%m-%d %H:%M} is in the future. Give a time that has passed.")

    def half(start: int) -> Progress | None:
        return progress and (lambda done, total: progress(start * total + done, 2 * total))

    if not (report := verify(store, progress=half(0))).ok:
        raise AuditError(f"Nothing was pruned, since it would hide this: {report.problem}")
    return pruning.prune(store, operator(by), as_moment(before), half(1))


def rotate_key(store: Store, *, by: str | None = None) -> str:
    """Gives the new public key."""
    from sandbox.store import rotation

    return rotation.rotate(store, operator(by)).public


def operator(by: str | None) -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return by or getpass.getuser()
    return "unnamed user"
