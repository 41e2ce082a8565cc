"""Reading the log. Needs a store, and no policy."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from sandbox.audit import verify
from sandbox.audit.stats import Stats
from sandbox.audit.verify import Progress, Report, Verification
from sandbox.audit.views import CallView, Note, Page, RunView, call_view, note
from sandbox.errors import RunError, StoreError
from sandbox.models import Json
from sandbox.store import Store, calls, runs, search
from sandbox.store.records import NEVER, Record
from sandbox.store.search import Query
from sandbox.text import one_line

MAX_PAGE = 1_000
_STREAMED = 200  # calls read at a time
_EVERYTHING = Query()

log = logging.getLogger("sandbox.audit")


class AuditLog:
    """With `context`, only runs whose context has all of its entries exist for this object."""

    def __init__(self, store: Store, context: Mapping[str, Json] | None = None) -> None:
        self._store = store
        self._sql = store.database.search
        self._context = dict(context or {})

    def search(
        self, query: Query = _EVERYTHING, *, limit: int = 50, before: int | None = None
    ) -> Page[CallView]:
        """Newest first. With `query.text` a page may be short, or empty, and still have a next."""
        self._settle()
        limit = max(1, min(limit, MAX_PAGE))
        whole = search.span(self._sql, query)
        stop = whole.stop if before is None else max(0, min(whole.stop, before))
        start = (
            max(whole.start, stop - search.TEXT_WINDOW)
            if query.text and not query.run
            else whole.start
        )
        found = search.find(self._sql, query, self._context, range(start, stop), limit + 1, True)
        more = search.last_seq(self._sql, start) + 1 if start > whole.start else None
        return Page(self._views(found[:limit]), found[limit - 1][0] if len(found) > limit else more)

    def newest(self, query: Query = _EVERYTHING, page: int = _STREAMED) -> Iterator[CallView]:
        """Every match, newest first, in flat memory."""
        before = None
        while True:
            found = self.search(query, limit=page, before=before)
            yield from found.items
            if (before := found.next) is None:
                return

    def oldest(
        self, query: Query = _EVERYTHING, *, after: int = 0, progress: Progress | None = None
    ) -> Iterator[CallView]:
        """Every match whose latest record comes after `after`, oldest first, in flat memory."""
        self._settle()
        whole = search.span(self._sql, query)
        start = max(whole.start, after + 1)
        while start < whole.stop:
            within = range(start, whole.stop)
            found = search.find(self._sql, query, self._context, within, _STREAMED, False)
            yield from self._views(found)
            start = found[-1][0] + 1 if len(found) == _STREAMED else whole.stop
            if progress:
                progress(start - whole.start, len(whole))

    def position(self) -> int:
        """The number of the latest record. It grows whenever anything happens."""
        return search.last_seq(self._sql)

    def call(self, call_id: str) -> CallView:
        self._settle()
        last = calls.standing(self._sql, one_line(call_id))
        records = calls.history(self._sql, last.call_id) if last else []
        if not (records and records[0].status and self._sees(records[0].run_id)):
            raise RunError(f"There is no call {call_id[:80]!r} in this store.")
        return call_view(records)

    def run(self, run_id: str) -> RunView:
        return self._run_view(runs.opening(self._sql, run_id, self._context))

    def runs(self, *, limit: int = 50, before: int | None = None) -> Page[RunView]:
        """Newest first."""
        limit = max(1, min(limit, MAX_PAGE))
        stop = NEVER if before is None else max(0, min(before, NEVER))
        found = runs.newest(self._sql, self._context, stop, limit + 1)
        views = [self._run_view(r) for r in found[:limit] if self._sees(r.run_id)]
        return Page(views, found[limit - 1].seq if len(found) > limit else None)

    def timeline(self, run_id: str) -> list[CallView | Note]:
        """All of a run, in the order in which each entry began."""
        self._settle()
        first = runs.opening(self._sql, run_id, self._context)
        entries: dict[object, list[Record]] = defaultdict(list)
        for record in runs.records(self._sql, first.run_id, after=first.seq):
            entries[record.call_id if record.status else record.seq].append(record)
        return [call_view(each) if each[0].status else note(each[0]) for each in entries.values()]

    def stats(
        self,
        query: Query = _EVERYTHING,
        *,
        latest: int | None = None,
        progress: Progress | None = None,
    ) -> Stats:
        """Reads every match, or only the `latest` ones."""
        stats = Stats()
        matches = self.oldest(query, progress=progress) if latest is None else self.newest(query)
        for call in islice(matches, latest):
            stats.add(call)
        return stats

    def verify(self, key: str = "", progress: Progress | None = None) -> Report:
        """Check the whole log, whatever the context. `key`: the public key, in hex."""
        return verify.verify(self._store, key, progress)

    def verification(self) -> Verification:
        return verify.state(self._store)

    def _views(self, found: Sequence[tuple[int, str]]) -> list[CallView]:
        views = [call_view(history) for history in search.histories(self._sql, found)]
        # The table of contexts only speeds the search. The run's own record decides.
        seen = {run for run in {v.run_id for v in views} if self._sees(run)}
        return [view for view in views if view.run_id in seen]

    def _run_view(self, first: Record) -> RunView:
        last, prompt, *counts = runs.summary(self._sql, first.run_id)
        known = first.details
        return RunView(
            first.run_id, first.when, last.when, known.context, prompt, known.policy, *counts
        )

    def _sees(self, run_id: str) -> bool:
        return runs.has(self._sql, run_id, self._context)

    def _settle(self) -> None:
        try:
            calls.settle(self._store)
        except StoreError as error:  # a copy of a store, or a full disk, can still be read
            log.info("Dead calls and expired requests are shown as they last stood: %s", error)
