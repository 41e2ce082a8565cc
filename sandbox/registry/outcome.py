"""Turns a tool's reply, which is hostile, into what the model and the log are given."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace

from sandbox.grants import Limits
from sandbox.isolation.backend import Ending
from sandbox.isolation.child.messages import MAX_DEPTH, MOST_PRINTED, TOO_DEEP, admit
from sandbox.models import Json, JsonObject, Media, Outcome, Status
from sandbox.output import CUT, to_json
from sandbox.registry.secrets import Secrets
from sandbox.text import NOT_TEXT, size
from sandbox.tools.leaves import leaves_of


def interpret(ending: Ending, limits: Limits, secrets: Secrets) -> Outcome:
    cleaner = _Cleaner(secrets)
    status, value, limit = Status.ERROR, None, ending.limit
    content, printed, is_cut = cleaner.text(ending.problem) if ending.problem else "", "", False
    if reply := ending.reply:
        printed = reply.printed and _Cleaner(secrets).text(reply.printed)[: 2 * MOST_PRINTED]
        try:
            value = (
                reply.value
                if cleaner.has_nothing_to_do(reply.value)
                else cleaner.value(reply.value)
            )
        except RecursionError:
            content = TOO_DEEP
        else:
            status, limit = Status.ERROR if reply.failed else Status.OK, reply.limit
            value, content, is_cut = _fit(value, reply.cut, limits.output, secrets)

    if limit:
        status = Status.TIMEOUT if limit == "timeout" else Status.LIMIT
        limits = replace(limits, timeout=min(limits.timeout, ending.timeout or math.inf))
        so_far = "" if value is None else f" Until then: {content}"
        content = f"{_describe(limit, limits)} It may have done a part. Ask for less.{so_far}"
    elif status is Status.ERROR:
        value = None
    if connections := tuple(map(cleaner.value, ending.connections)):
        content += _refusals(connections)  # also if it says ok: it may have made do without them
    media, left_out = _media(reply.media, secrets) if reply and reply.media else ((), "")
    content += left_out + "".join([f"\n[{cleaner.text(note)}]" for note in ending.notes])
    limit = limit or ("output" if is_cut or cleaner.saw_cut else None)
    return Outcome(status, value, content, limit, ending.usage, printed, connections, media)


class _Cleaner:
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self.saw_cut = False

    def text(self, text: str) -> str:
        if "\0" in text or not text.isascii():
            text = NOT_TEXT.sub("\ufffd", text)
        text = self._secrets.scrub(text)
        if CUT in text:
            self.saw_cut = True
            for split in (str.partition, str.rpartition):  # a tool's own cut, and the worker's
                before, _, after = split(text, CUT)
                text = CUT.join(self._secrets.without_halves(before, after))
        return text

    def has_nothing_to_do(self, value: Json) -> bool:
        """Looks at all of its text at once, which is far quicker than piece by piece."""
        if not (
            isinstance(value, dict | list)
            and value
            and (leaves := leaves_of(value, MAX_DEPTH, sys.maxsize))
        ):
            return False
        joined = "\t".join(set(leaves.texts))
        return CUT not in joined and self.text(joined) == joined

    def value(self, value: Json, depth: int = 0) -> Json:
        if isinstance(value, str):
            return self.text(value)
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, list):
            return [self.value(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return {self.text(key): self.value(item, depth + 1) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value


def _fit(value: Json, is_cut: bool, room: int, secrets: Secrets) -> tuple[Json, str, bool]:
    content = value if isinstance(value, str) else to_json(value)
    if not isinstance(value, str) and (scrubbed := secrets.scrub(content)) != content:
        value = content = scrubbed  # a secret that was returned as a number
    if is_cut:
        content = content.removesuffix(CUT)
    if not is_cut and (4 * len(content) <= room or len(content.encode()) <= room):
        return value, content, False
    kept = content.encode()[:room].decode(errors="ignore")
    note = f"[The output was cut at its limit of {size(room)}. Ask for less, or for one part.]"
    return kept, f"{kept}\n{note}", True


def _media(given: Sequence[Media], secrets: Secrets) -> tuple[tuple[Media, ...], str]:
    """Those that may be passed on, and lines about the others."""
    kept: list[Media] = []
    left_out = ""
    for piece in given:
        text, count = piece.mime + piece.data.decode(errors="replace"), len(kept)
        if secrets.scrub(text) != text:
            left_out += "\n[A picture or file was left out, since it holds a secret.]"
        elif (line := admit(piece, kept)) and len(kept) == count:
            left_out += f"\n{line}"
    return tuple(kept), left_out


def _describe(limit: str, limits: Limits) -> str:
    amount = getattr(limits, limit)
    if limit == "timeout":
        return f"The tool was stopped at its timeout of {amount:g} s."
    spelled = {"cpu": f"{amount:g} s", "processes": str(amount)}.get(limit) or size(amount)
    return f"The tool was stopped at its {limit} limit of {spelled}."


def _refusals(connections: tuple[JsonObject, ...]) -> str:
    refused = [entry for entry in connections if not entry["allowed"]][:3]
    places = (f"{e['host']}:{e['port']}" if e["port"] else e["host"] for e in refused)
    return "".join(f"\n{place} {e['reason']}." for place, e in zip(places, refused, strict=True))
