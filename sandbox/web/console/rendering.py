"""Templates, and how values are written in them. Every value is escaped and made visible."""

import json
import re
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from sandbox.models import Json
from sandbox.text import one_line, size, visible
from sandbox.web.access import Access
from sandbox.web.problems import Problem

MAX_FIELDS = 1_000

_UNUSUAL = re.compile(r"[^\n\t -~]")
_DIFF_LINES = {"+": "added", "-": "removed", "@": "hunk"}
_JSON_TYPES = {str: "text", bool: "boolean", int: "number", float: "number", list: "list"}


def render(template: str, status: int = 200, **values: object) -> Response:
    return HTMLResponse(_templates.get_template(template).render(values), status)


def page(access: Access, template: str, status: int = 200, **values: object) -> Response:
    """A page for someone who has signed in."""
    state = access.log.verification()
    broken = bool(state.problem or (state.last and not state.last.ok))
    waiting = access.approvals.count()
    return render(template, status, access=access, waiting=waiting, broken=broken, **values)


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
    return RedirectResponse(f"{path}?{urlencode(query)}" if query else path, 303)


def as_json(value: Json, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _marked(text: str) -> Markup:
    """Highlights what `visible` spells out, so that it differs from text that looks the same."""

    def mark(match: re.Match[str]) -> str:
        spelled = visible(match[0])
        return spelled if spelled == match[0] else f"<mark>{spelled}</mark>"

    return Markup(_UNUSUAL.sub(mark, escape(text)))  # nosec B704


def _stretches(diff: str) -> list[tuple[str, str]]:
    """Lines of one kind stay together: a browser stalls on an element for each of a million."""
    lines = diff.removesuffix("\n").split("\n")
    heading = 2 if diff.startswith("--- ") else 0
    found = [("file", "\n".join(lines[:heading]))] if heading else []
    groups = groupby(lines[heading:], lambda line: _DIFF_LINES.get(line[:1], ""))
    return found + [(kind, "\n".join(group)) for kind, group in groups]


def _brief(value: Json, width: int = 120) -> str:
    if isinstance(value, dict):
        parts = (f"{name[:width]}: {_brief(v, width)}" for name, v in list(value.items())[:12])
        text = ", ".join(parts)
    else:
        text = value if isinstance(value, str) else as_json(value)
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
_templates.filters.update(
    marked=_marked,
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
