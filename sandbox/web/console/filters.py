"""What the search form of the log and of the runs sends."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field, StringConstraints

from sandbox.audit import Query
from sandbox.errors import AuditError
from sandbox.web.problems import Problem

PERIODS = {"hour": 1, "day": 24, "week": 24 * 7, "month": 24 * 30}  # in hours

_ID = re.compile(r"(run|call)_[0-9a-f]{20,24}")

Text = Annotated[str, StringConstraints(max_length=500, strip_whitespace=True)]


class Filters(BaseModel):
    text: Text = ""
    tool: Text = ""
    status: Text = ""
    run: Text = ""
    period: Literal["", "hour", "day", "week", "month"] = ""
    since: Text = ""  # this and `until` are wall-clock times in `zone`, and both are included
    until: Text = ""
    zone: Text = ""
    before: int | None = Field(None, ge=0, le=2**62)

    @property
    def address(self) -> str | None:
        """Of the run or the call whose id was pasted as the text."""
        named = _ID.fullmatch(self.text)
        return f"/{named[1]}s/{named[0]}" if named else None

    @property
    def is_set(self) -> bool:
        return bool(self.model_dump(exclude={"zone", "before"}, exclude_defaults=True))

    @property
    def finds_notes(self) -> bool:
        """The user's words and added text have no tool or status, and go on the first page."""
        return bool(self.text) and not (self.tool or self.status or self.before)

    def link(self, *only: str, **changed: object) -> str:
        """The query string that keeps these filters, or only the named ones."""
        kept = {**self.model_dump(include=set(only) or None, exclude_defaults=True), **changed}
        return f"?{urlencode(kept)}" if kept else ""

    def query(self) -> Query:
        starts = [self._time(self.since)] if self.since else []
        if self.period:
            starts.append(datetime.now(UTC) - timedelta(hours=PERIODS[self.period]))
        until = self._time(self.until, timedelta(minutes=1)) if self.until else None
        try:
            return Query(
                self.run, self.tool, self.status, max(starts, default=None), until, self.text
            )
        except AuditError as error:
            raise Problem(422, str(error)) from None

    def _time(self, text: str, later: timedelta = timedelta()) -> datetime:
        try:
            zone = ZoneInfo(self.zone) if self.zone not in ("", "UTC") else UTC
        except KeyError, ValueError, OSError:
            raise Problem(422, f"The server knows no time zone {self.zone[:60]!r}.") from None
        try:
            time = datetime.fromisoformat(text)
            return time.replace(tzinfo=time.tzinfo or zone).astimezone(UTC) + later
        except ValueError, OverflowError:
            raise Problem(422, f"{text[:60]!r} is not a time such as 2027-01-31T14:30.") from None
