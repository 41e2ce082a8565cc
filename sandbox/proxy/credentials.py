"""Puts credentials into a request in place of their placeholders, and takes them out of replies."""

import base64
import binascii
import re
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import quote

from sandbox.grants import PLACEHOLDER, Credential, placeholder
from sandbox.proxy.routes import UNBOUND, Refused, Site
from sandbox.redaction import spellings

Headers = list[tuple[bytes, bytes]]

_MARK = PLACEHOLDER.encode()
_NAMED = re.compile(_MARK + rb"(\w{1,100})")
# Only a whole word is exchanged. With text of its own beside a key, a tool could learn the key
# piece by piece from a server that quotes the start or the end of one that it rejects.
_WORD = re.compile(rb"(?<![^ =:,;&\"])[\w-]{0,12}" + _MARK + rb"(\w{1,100})(?![^:,;&\"])")
# Servers act on these, or quote them in pieces, but take no key in them.
_NOT_FOR_KEYS = re.compile(
    rb"accept.*|content-.*|if-.*|sec-.*|access-control-.*|host|origin|referer|user-agent", re.I
)


class Exchange:
    """For one request. `is_safe` says that it travels over TLS, or stays on this machine."""

    def __init__(self, site: Site, is_safe: bool) -> None:
        self.used: list[str] = []
        self.echoes: dict[bytes, bytes] = {}  # what was sent, and what the tool wrote in its place
        self._bound = {credential.name: credential for credential in site.credentials}
        self._is_safe = is_safe

    def target(self, target: bytes) -> bytes:
        path, mark, query = target.partition(b"?")
        self.check_absent(path, "the path")
        return path + mark + self._exchange(query, in_query=True)

    def header(self, name: bytes, value: bytes) -> bytes:
        if _NOT_FOR_KEYS.fullmatch(name):
            self.check_absent(value, f"the {name.decode()} header")
            return value
        scheme, _, written = value.partition(b" ")
        if name.lower() != b"authorization" or scheme.lower() != b"basic":
            return self._exchange(value)
        try:
            login = base64.b64decode(written.strip(), validate=True)
        except binascii.Error:
            return self._exchange(value)  # the credential may be the encoded login itself
        if _MARK not in login:
            return value
        sent = base64.b64encode(self._exchange(login))
        self.echoes[sent] = written.strip()
        return scheme + b" " + sent

    def check_absent(self, data: bytes, place: str) -> None:
        for match in _NAMED.finditer(data):
            if (name := match[1].decode()) in self._bound:
                raise Refused(
                    f"was sent the placeholder of {name} in {place}. A credential goes only into "
                    f"a header or the query, as a whole value. {UNBOUND}"
                )

    def _exchange(self, data: bytes, in_query: bool = False) -> bytes:
        if _MARK not in data:
            return data

        def value_of(word: re.Match[bytes]) -> bytes:
            value = self._value(word[1].decode())
            return (quote(value, safe="") if in_query else value).encode()

        self.check_absent(_WORD.sub(b"", data), "a longer word")
        return _WORD.sub(value_of, data)

    def _value(self, name: str) -> str:
        if (credential := self._bound.get(name)) is None:
            raise Refused(
                f"was sent the placeholder of {name}, which `credentials` does not bind to it"
            )
        if not credential.usable:
            raise Refused(
                f"was sent the placeholder of {name}, which is not in this tool's `secrets`"
            )
        if not credential.value:
            raise Refused(f"needs {name}, which is not set, and is not among this run's `secrets`")
        if not self._is_safe:
            raise Refused(f"was to get {name} over plain HTTP. Use https")
        self.used += [name] * (name not in self.used)
        return credential.value.strip()


class Mask:
    """Replaces whole spellings only.

    A tool can make a server echo its guesses. If a part of a value were masked or held back, it
    would learn which guesses are right, one character at a time.
    """

    def __init__(self, credentials: tuple[Credential, ...], echoes: dict[bytes, bytes]) -> None:
        pairs = [*echoes.items(), *_placeholders(credentials)]
        self._pairs = sorted(pairs, key=lambda pair: -len(pair[0]))
        self._longest = len(self._pairs[0][0]) if pairs else 0
        self._breaks = [b for b in (b"\n", b" ") if not any(b in old for old, _ in pairs)]
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        """Gives the placeholder, so that a link to the next page still works."""
        for spelling, written in self._pairs:
            data = data.replace(spelling, written)
        return data

    def stream(self, data: bytes) -> bytes:
        """Keeps the length. The last word waits for more, or for empty `data` at the end."""
        masked = self._held + data
        for spelling, _ in self._pairs:
            masked = masked.replace(spelling, b"*" * len(spelling))
        ends = (masked.rfind(each, -self._longest) + 1 for each in self._breaks)
        cut = max(len(masked) - self._longest + 1, *ends, 0) if data else len(masked)
        self._held = masked[cut:]
        return masked[:cut]


@lru_cache(maxsize=256)
def _placeholders(credentials: tuple[Credential, ...]) -> Iterable[tuple[bytes, bytes]]:
    return [
        (spelling.encode(), placeholder(credential.name, credential.value).encode())
        for credential in credentials
        if credential.value
        for spelling in spellings(credential.value)
    ]
