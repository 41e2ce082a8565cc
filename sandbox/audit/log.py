"""Reading the log. Needs a store, and no policy."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from sandbox.audit import search, verify
from sandbox.audit.search import Query
from sandbox.audit.stats import Stats
from sandbox.audit.verify import Progress, Report, Verification
from sandbox.audit.views import CallView, Note, Page, RunView, call_view, note
from sandbox.errors import RunError, StoreError
from sandbox.models import Json
from sandbox.store import Store, calls, runs
from sandbox.store.records import Record, pages, select
from sandbox.store.schema import IS_RUN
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
        more = search.last_before(self._sql, start) + 1 if start > whole.start else None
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
        records = calls.history(self._sql, one_line(call_id))
        if records and records[-1].kind == "join":
            records = calls.history(self._sql, records[-1].body["request"])
        if not (records and records[0].status and self._sees(records[0].run_id)):
            raise RunError(f"There is no call {call_id[:80]!r} in this store.")
        return call_view(records)

    def run(self, run_id: str) -> RunView:
        return self._run_view(runs.opening(self._sql, run_id, self._context))

    def runs(self, *, limit: int = 50, before: int | None = None) -> Page[RunView]:
        """Newest first."""
        limit = max(1, min(limit, MAX_PAGE))
        within, pairs = runs.within(self._sql, "records", self._context)
        condition = f"{IS_RUN} AND {within} AND seq < ? ORDER BY seq DESC LIMIT ?"
        stop = 2**62 if before is None else max(0, min(before, 2**62))
        found = select(self._sql, condition, *pairs, stop, limit + 1)
        views = [self._run_view(r) for r in found[:limit] if self._sees(r.run_id)]
        return Page(views, found[limit - 1].seq if len(found) > limit else None)

    def timeline(self, run_id: str) -> list[CallView | Note]:
        """All of a run, in the order in which each entry began."""
        self._settle()
        first = runs.opening(self._sql, run_id, self._context)
        entries: dict[object, list[Record]] = defaultdict(list)
        for page in pages(self._sql, "run_id = ?", first.run_id, after=first.seq):
            for record in page:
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
        if not found:
            return []
        latest = {call_id: seq for seq, call_id in found}
        histories: dict[str, list[Record]] = {call_id: [] for call_id in latest}
        records = select(self._sql, f"call_id IN ({','.join('?' * len(latest))})", *latest)
        for record in sorted(records, key=lambda record: record.seq):
            if record.seq <= latest[record.call_id]:  # as the call stood when it matched
                histories[record.call_id].append(record)
        views = [call_view(history) for history in histories.values() if history]
        # The table of contexts only speeds the search. The run's own record decides.
        seen = {run for run in {v.run_id for v in views} if self._sees(run)}
        return [view for view in views if view.run_id in seen]

    def _run_view(self, first: Record) -> RunView:
        sql, run_id = self._sql, first.run_id
        [last] = select(sql, "run_id = ? ORDER BY seq DESC LIMIT 1", run_id)
        said = select(sql, "run_id = ? AND kind = 'user' ORDER BY seq LIMIT 1", run_id)
        [(count,)] = sql(
            "SELECT count(DISTINCT call_id) FROM records WHERE run_id = ? AND kind = 'decision'",
            (run_id,),
        )
        [(waiting,)] = sql(
            "SELECT count(*) FROM requests WHERE run_id = ? AND status = 'pending'", (run_id,)
        )
        prompt = said[0].body["text"] if said else ""
        body = first.body
        return RunView(
            run_id, first.when, last.when, body["context"], prompt, body["policy"], count, waiting
        )

    def _sees(self, run_id: str) -> bool:
        return runs.has(self._sql, run_id, self._context)

    def _settle(self) -> None:
        try:
            calls.settle(self._store)
        except StoreError as error:  # a copy of a store, or a full disk, can still be read
            log.info("Dead calls and expired requests are shown as they last stood: %s", error)
