"""Templates, and how values are written in them. Every value is escaped and made visible."""

import json
import re
from collections.abc import Iterable
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from sandbox.audit import matches
from sandbox.audit.log import MOST_COUNTED
from sandbox.models import Json
from sandbox.store.records import STATUSES
from sandbox.text import one_line, size, visible
from sandbox.web.access import Access, is_broken
from sandbox.web.console.filters import PERIODS
from sandbox.web.problems import Problem

MAX_FIELDS = 1_000
MOST_MARKS = 500  # in one text
LEAD = 15  # characters that an excerpt shows before its match

_UNUSUAL = re.compile(r"[^\n\t -~]+")
_FOUND = Markup('<mark class="found">{}</mark>')
_DIFF_LINES = {"+": "added", "-": "removed", "@": "hunk"}
_JSON_TYPES = {str: "text", bool: "boolean", int: "number", float: "number", list: "list"}


def render(template: str, status: int = 200, **values: object) -> Response:
    return HTMLResponse(_templates.get_template(template).render(values), status)


def page(access: Access, template: str, status: int = 200, **values: object) -> Response:
    """A page for someone who has signed in."""
    values |= {
        "broken": is_broken(access.log.verification()),
        "waiting": access.approvals.count(),
        "stops": access.stops.list(),
    }
    return render(template, status, access=access, **values)


async def _read_form(request: Request) -> dict[str, str]:
    try:
        text = (await request.body()).decode()
        fields = parse_qsl(text, keep_blank_values=True, errors="strict", max_num_fields=MAX_FIELDS)
    except ValueError:
        raise Problem(400, "The form cannot be read.") from None
    # A browser sends every line break as CR LF.
    return {name: value.replace("\r\n", "\n") for name, value in fields}


Form = Annotated[dict[str, str], Depends(_read_form)]


def see(path: str, **query: str) -> Response:
    query = {name: value for name, value in query.items() if value}
    return RedirectResponse(f"{path}?{urlencode(query)}" if query else path, 303)


def as_json(value: Json, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _marked(text: str, sought: str = "") -> Markup:
    """Highlights what a search for `sought` matches."""
    parts, done = [], 0
    for start, end in matches(text, sought)[:MOST_MARKS] if sought else ():
        parts += [_spelled(text[done:start]), _FOUND.format(_spelled(text[start:end]))]
        done = end
    return Markup().join([*parts, _spelled(text[done:])])


def _excerpt(texts: Iterable[str | None], sought: str, width: int = 160) -> Markup:
    """One line: around the first match, or else the start of the first text."""
    shown = [text or "" for text in texts]
    found = ((text, span[0]) for text in shown if sought for span in matches(text, sought)[:1])
    text, place = next(found, (shown[0], 0))
    start = place - LEAD if place > 2 * LEAD else 0
    line = " ".join(text[start : start + width].split())
    return _marked("…" * (start > 0) + line + "…" * (len(text) > start + width), sought)


def _spelled(text: str) -> Markup:
    """Highlights what `visible` spells out, so that it differs from text that looks the same."""

    def mark(match: re.Match[str]) -> str:
        if visible(match[0]) == match[0]:
            return match[0]
        return "".join(c if visible(c) == c else f"<mark>{visible(c)}</mark>" for c in match[0])

    return Markup(_UNUSUAL.sub(mark, escape(text)))  # nosec B704


def _stretches(diff: str) -> list[tuple[str, str]]:
    """Lines of one kind stay together: a browser stalls on an element for each of a million."""
    lines = diff.removesuffix("\n").split("\n")
    heading = next((n for n, line in enumerate(lines) if line.startswith("@@")), 0)
    found = [("file", "\n".join(lines[:heading]))] if heading else []
    groups = groupby(lines[heading:], lambda line: _DIFF_LINES.get(line[:1], ""))
    return found + [(kind, "\n".join(group)) for kind, group in groups]


def as_text(value: Json) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {as_text(each)}" for name, each in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(as_text, value))}]"
    return value if isinstance(value, str) else as_json(value)


def _brief(value: Json, width: int = 120) -> str:
    text = as_text(value)
    return one_line(text[:width]) + "…" * (len(text) > width)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"


def _finalize(value: object) -> object:
    return value if isinstance(value, Markup) else visible(str(value))


_templates = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    finalize=_finalize,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(statuses=STATUSES, periods=PERIODS, most_counted=MOST_COUNTED)
_templates.filters.update(
    marked=_marked,
    excerpt=_excerpt,
    as_text=as_text,
    # For the value of a form field: what is spelled out there would be sent back as typed.
    verbatim=escape,
    stretches=_stretches,
    brief=_brief,
    json=as_json,
    duration=_duration,
    size=size,
    one_line=one_line,
    number="{:,}".format,
    moment=datetime.fromisoformat,
    json_type=lambda value: _JSON_TYPES.get(type(value), "null" if value is None else "object"),
)
