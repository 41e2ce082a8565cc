"""Finds text in what is shown of the records, in any script and case.

The database's own full-text index holds every three characters in a row of every word. So it finds
a part of a word, and needs no spaces between words. It only names candidates: `holds` decides.
No call waits for it. A quiet writer keeps it up to date, and a search does what is left.
"""

import math
import re
import time
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, islice

from sandbox.errors import AuditError
from sandbox.models import Json
from sandbox.store.database import Database, Sql, Statement
from sandbox.store.records import PAGE, Record, stream

LOCK = "terms"
MOST_TERMS = 50_000  # in one record. PostgreSQL takes at most 1 MB of them.
MOST_UNINDEXED = 500  # records that a search would rather read than index
MOST_SOUGHT = 32  # terms of a query that the index is asked for

_SHOWN = (
    "arguments unparsed content note printed why reason approver text context limit files".split()
)
_WORD = re.compile(r"[^\s\0-/:-`{-\x7f\ud800-\udfff]+")  # in folded text
_ANYTHING = "anything"  # the only term of a record that has too many
_REACH = "SELECT seq, removals FROM indexing"


def fold(text: str) -> str:
    """The form in which texts are compared."""
    return " ".join(_folded(text).split())


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return text.replace("i\u0307", "i").replace("ı", "i")  # Turkish pairs its cases differently


def matches(text: str, wanted: str) -> list[tuple[int, int]]:
    """Where a search for `wanted` matches `text`: the start and the end of each place."""
    import regex

    if not (wanted := fold(wanted)) or wanted not in fold(text):
        return []
    # Folding changes lengths, so each character is folded with its marks, and measured.
    pieces = regex.findall(r"\X", text)
    folded = list(map(_folded, pieces))
    before, after = ([0, *accumulate(map(len, each))] for each in (pieces, folded))
    places = re.finditer(r"\s+".join(map(re.escape, wanted.split())), "".join(folded))
    return [
        (before[bisect_right(after, each.start()) - 1], before[bisect_left(after, each.end())])
        for each in places
    ]


def holds(record: Record, wanted: str) -> bool:
    """`wanted` is folded."""
    return any(wanted in fold(text) for text in _shown(record))


def _shown(record: Record) -> Iterator[str]:
    yield str(record.tool)
    with suppress(AuditError, LookupError, TypeError, ValueError, RecursionError):  # it is damaged
        body = record.body
        for name in _SHOWN:
            yield from _texts(body.get(name))
        yield from (str(each["host"]) for each in body.get("connections", ()))
        if body.get("value_is_json") and "\\" in body["content"]:  # else it reads the same
            yield from _texts(record.result().value)


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)


def _terms(record: Record) -> str:
    words = set(_WORD.findall(_folded(" ".join(_shown(record)))))
    terms = {word[start : start + 3] for word in words for start in range(len(word))}
    return "'" + "' '".join(terms if 0 < len(terms) <= MOST_TERMS else [_ANYTHING]) + "'"


def expression(database: Database, wanted: str) -> str | None:
    """What to ask the index for. None if `wanted` has no word."""
    dialect, words = database.dialect, _WORD.findall(wanted)
    terms = [f"'{word[at : at + 3]}'" for word in words for at in range(len(word) - 2)]
    terms = terms or [f"'{word}'{dialect['prefix']}" for word in words]
    terms = list(dict.fromkeys(terms))
    sought = dialect["and"].join(terms[:: len(terms) // MOST_SOUGHT + 1])
    return f"({sought}){dialect['or']}'{_ANYTHING}'" if terms else None


def candidates(database: Database, expression: str, before: int) -> Iterator[list[int]]:
    """Pages of the numbers of the records that may match, newest first."""
    # Ever longer stretches, so that a common word does not cost a look at all its records.
    find, length = database.dialect["find_terms"], 20_000
    while before > 1:
        start = max(1, before - length)
        numbers = [seq for (seq,) in database.search(find, (expression, start, before, 10 * PAGE))]
        yield from (numbers[at : at + PAGE] for at in range(0, len(numbers), PAGE))
        is_full = len(numbers) == 10 * PAGE
        before, length = (numbers[-1], 20_000) if is_full else (start, 50 * length)


def reach(sql: Sql) -> int:
    """The last record that is in the index."""
    return int(sql(_REACH)[0][0])


def is_far_behind(sql: Sql) -> bool:
    unindexed = "SELECT 1 FROM records WHERE seq > ? ORDER BY seq LIMIT 1 OFFSET ?"
    return bool(sql(unindexed, (reach(sql), MOST_UNINDEXED)))


def catch_up(
    database: Database,
    seconds: float = math.inf,
    progress: Callable[[int, int], object] | None = None,
) -> None:
    """Stops soon after `seconds`."""
    end, first = database.settled(), reach(database.search)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        [state] = database.search(_REACH)
        seq, additions = state[0], []
        for record in islice(stream(database.search, "seq <= ?", end, after=seq), 5 * PAGE):
            seq = record.seq
            if _is_indexed(record):
                additions.append(Statement(database.dialect["add_terms"], (seq, _terms(record))))
            if time.monotonic() > deadline:
                break
        if seq == state[0]:
            return
        # Another process may have been first, or have erased what was just read.
        with database.transaction(locks=[LOCK]) as sql:
            if sql(_REACH) == [state]:
                sql.commit([*additions, Statement("UPDATE indexing SET seq = ?", (seq,))])
        if progress:
            progress(seq - first, end - first)


def removal(database: Database, sql: Sql, records: Iterable[Record]) -> list[Statement]:
    """For a transaction that holds `LOCK`, and that erases or deletes these records."""
    remove, indexed = database.dialect["remove_terms"], reach(sql)
    found = (each for each in records if each.seq <= indexed and _is_indexed(each))
    statements = [Statement(remove, (each.seq, _terms(each))) for each in found]
    return [*statements, Statement("UPDATE indexing SET removals = removals + 1")]


def clear(database: Database, sql: Sql) -> None:
    sql(database.dialect["clear_terms"])
    sql("UPDATE indexing SET seq = 0, removals = removals + 1")


def _is_indexed(record: Record) -> bool:
    return not (record.erased or record.is_general)
