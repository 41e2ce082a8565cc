"""Reading the log. Needs a store, and no policy."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from sandbox.audit import verify
from sandbox.audit.stats import Stats
from sandbox.audit.verify import Progress, Report, Verification
from sandbox.audit.views import CallView, Note, Page, RunView, call_view, note, run_view
from sandbox.errors import RunError, StoreError
from sandbox.models import Json
from sandbox.store import Store, calls, fulltext, runs, search
from sandbox.store.records import ENDED, NEVER, Record, digest
from sandbox.store.search import Query
from sandbox.text import one_line

MAX_PAGE = 1_000
MOST_COUNTED = 10_000
_STREAMED = 200  # calls read at a time
_EVERYTHING = Query()


log = logging.getLogger("sandbox.audit")


class AuditLog:
    """With `context`, only runs whose context has all of its entries exist for this object."""

    def __init__(self, store: Store, context: Mapping[str, Json] | None = None) -> None:
        self._store = store
        self._database = store.database
        self._sql = store.database.search
        self._context = dict(context or {})

    def search(
        self, query: Query = _EVERYTHING, *, limit: int = 50, before: int | None = None
    ) -> Page[CallView]:
        """Newest first."""
        self._prepare(query)
        return _page(self._calls(query, _cursor(before), min(limit, MAX_PAGE) + 1), limit)

    def newest(self, query: Query = _EVERYTHING, page: int = _STREAMED) -> Iterator[CallView]:
        """Every match, newest first, in flat memory."""
        self._prepare(query)
        return (call for _, call in self._calls(query, NEVER, min(page, MAX_PAGE)))

    def oldest(
        self,
        query: Query = _EVERYTHING,
        *,
        after: int = 0,
        until: int | None = None,
        progress: Progress | None = None,
    ) -> Iterator[CallView]:
        """Every match whose latest record lies between two cursors, oldest first, in flat memory.

        The `seq` of the last one is a cursor too: no call will appear before it.
        """
        self._settle()
        whole = search.span(self._sql, query)
        start = max(whole.start, after + 1)
        stop = min(whole.stop, (self.cursor() if until is None else until) + 1)
        wanted = fulltext.fold(query.text or "")
        while start < stop:
            within = range(start, stop)
            found = search.find(
                self._store.database, query, self._context, within, _STREAMED, False
            )
            for call in self._views(search.histories(self._sql, found)):
                if not wanted or any(fulltext.holds(each, wanted) for each in call.records):
                    yield call
            start = found[-1][0] + 1 if len(found) == _STREAMED else stop
            if progress:
                progress(start - whole.start, len(whole))

    def count(self, query: Query = _EVERYTHING, most: int = MOST_COUNTED) -> int:
        """How many calls match. It stops counting at `most`."""
        self._prepare(query)
        if query.text:
            found = search.calls_with_text(self._database, query, self._context, NEVER)
            return sum(1 for _ in islice(found, most))
        within = search.span(self._sql, query)
        return len(search.find(self._store.database, query, self._context, within, most, True))

    def notes(
        self, query: Query = _EVERYTHING, *, limit: int = 50, before: int | None = None
    ) -> Page[Note]:
        """The user's words and added text, newest first."""
        self._prepare(query)
        found = search.notes(self._database, query, self._context, _cursor(before))
        return _page(((each.seq, note(each)) for each in found if self._sees(each.run_id)), limit)

    def cursor(self) -> int:
        """Stands for now. Whatever is written later, by anyone, comes after it."""
        return self._database.settled()

    def ended(self, after: int) -> tuple[Iterator[CallView], int]:
        """The calls that have ended since a cursor, and the next cursor."""
        until = max(after, self.cursor())
        return (c for c in self.oldest(after=after, until=until) if c.status in ENDED), until

    def position(self) -> int:
        """Changes whenever anything happens. With a context, it says nothing of other runs."""
        if not self._context:
            return search.last_seq(self._sql)
        return int(digest(search.last_hash(self._sql, self._context))[:12], 16)

    def index(self, progress: Progress | None = None) -> None:
        """Bring the index of text up to date. A search does so when it has fallen far behind."""
        if not self._database.read_only:
            fulltext.catch_up(self._database, progress=progress)

    def call(self, call_id: str) -> CallView:
        self._settle()
        last = calls.standing(self._sql, one_line(call_id))
        records = calls.history(self._sql, last.call_id) if last else []
        if not (records and records[0].status and self._sees(records[0].run_id)):
            raise RunError(f"There is no call {call_id[:80]!r} in this store.")
        return call_view(records)

    def run(self, run_id: str) -> RunView:
        first = runs.opening(self._sql, run_id, self._context, or_erased=True)
        return run_view(first, *runs.summary(self._sql, first.run_id))

    def runs(
        self, query: Query = _EVERYTHING, *, limit: int = 50, before: int | None = None
    ) -> Page[RunView]:
        """Newest first. Times are those of a run's start, and text may be anywhere in it."""
        found = _page(self._run_ids(query, _cursor(before)), limit)
        return Page(list(map(self.run, found.items)), found.next)

    def run_count(self, query: Query = _EVERYTHING, most: int = MOST_COUNTED) -> int:
        self._prepare(query)
        found = search.find_runs(self._database, query, self._context, NEVER)
        return sum(1 for _ in islice(found, most))

    def timeline(self, run_id: str) -> list[CallView | Note]:
        """All of a run, in the order in which each entry began."""
        self._settle()
        first = runs.opening(self._sql, run_id, self._context, or_erased=True)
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
        """Check the whole log, whatever the context. `key`: a public key of the store, in hex."""
        return verify.verify(self._store, key, progress)

    def verification(self) -> Verification:
        return verify.state(self._store)

    def _calls(self, query: Query, before: int, size: int) -> Iterator[tuple[int, CallView]]:
        """Newest first, each with the cursor that leads past it."""
        if query.text:
            for seq, history in search.calls_with_text(
                self._database, query, self._context, before
            ):
                yield from ((seq, call) for call in self._views([history]))
            return
        whole = search.span(self._sql, query)
        stop, size = min(whole.stop, before), max(1, size)
        while found := search.find(
            self._store.database, query, self._context, range(whole.start, stop), size, True
        ):
            yield from (
                (call.seq, call) for call in self._views(search.histories(self._sql, found))
            )
            stop = found[-1][0] if len(found) == size else 0

    def _run_ids(self, query: Query, before: int) -> Iterator[tuple[int, str]]:
        self._prepare(query)
        for seq, run_id in search.find_runs(self._database, query, self._context, before):
            with suppress(RunError):
                yield seq, runs.opening(self._sql, run_id, self._context, or_erased=True).run_id

    def _views(self, histories: Sequence[Sequence[Record]]) -> list[CallView]:
        # The table of contexts only speeds the search. The run's own record decides.
        seen = {run for run in {each[-1].run_id for each in histories} if self._sees(run)}
        return [call_view(each) for each in histories if each[-1].run_id in seen]

    def _prepare(self, query: Query) -> None:
        self._settle()
        if query.text and not query.run and fulltext.is_far_behind(self._sql):
            try:
                self.index()
            except StoreError as error:
                log.info("The search reads the records that are not in its index: %s", error)

    def _sees(self, run_id: str) -> bool:
        return runs.has(self._sql, run_id, self._context)

    def _settle(self) -> None:
        try:
            calls.settle(self._store)
        except StoreError as error:  # a copy of a store, or a full disk, can still be read
            log.info("Dead calls and expired requests are shown as they last stood: %s", error)


def _cursor(before: int | None) -> int:
    return NEVER if before is None else max(0, min(before, NEVER))


def _page[T](found: Iterator[tuple[int, T]], limit: int) -> Page[T]:
    limit = max(1, min(limit, MAX_PAGE))
    first = list(islice(found, limit + 1))
    return Page([item for _, item in first[:limit]], first[limit - 1][0] if first[limit:] else None)
