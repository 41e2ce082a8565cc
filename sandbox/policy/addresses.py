"""Parses paths, URLs and mail addresses. Whatever two programs could read differently fails."""

import errno
import ipaddress
import os
import re
from dataclasses import replace
from pathlib import PurePath
from urllib.parse import unquote

from sandbox.grants import Destination, inside
from sandbox.models import JsonObject

MAX_PATH = 4096

_HOST_AND_PORT = r"(?P<host>\[[0-9A-Fa-f:.]+\]|[^\s:/?#@\[\]\\]+)(?::(?P<port>[0-9]{1,5}))?"
_URL = re.compile(rf"[A-Za-z][A-Za-z0-9+.-]*://(?:[\w.~%:+-]*@)?{_HOST_AND_PORT}(?:[/?#]\S*)?")
_NAME = re.compile(r"[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*")
_ENDS_IN_NUMBER = re.compile(r"(?:.*\.)?(?:[0-9]+|0x[0-9a-f]*)")
# No quotes, "%" or "!" before the "@": mail servers route on them.
_ADDRESS = r"[\w.+'=&#$*/^~-]+@[\w.-]+"
_MAILBOX = re.compile(rf"""({_ADDRESS})|(?:"[\w .,'-]*" ?|[\w .'-]*)<({_ADDRESS})>""")
_REQUEST = re.compile(r"([A-Za-z]+|\*)(?: +(/[^\s?#]*))?")
_NOT_A_PLAIN_PATH = re.compile(r"~|[A-Za-z][A-Za-z0-9+.-]+:/")
_PER_PROCESS = re.compile(r"/+(?:proc|dev/fd)/")


def host(url: str) -> str:
    """The host that a URL leads to."""
    if not (match := _URL.fullmatch(url)):
        raise ValueError("host() needs exactly one URL, such as https://example.com/page")
    return host_name(match["host"])


def mailbox(address: str) -> str:
    """The bare address in `ann@example.com` or `Ann <ann@example.com>`."""
    if len(address) > 512 or not (match := _MAILBOX.fullmatch(address.strip(" "))):
        raise ValueError("domain() needs exactly one address, such as ann@example.com")
    return match[1] or match[2]


def domain(address: str) -> str:
    return host_name(mailbox(address).partition("@")[2])


def host_name(written: str) -> str:
    """The one spelling of a host: lower-case ASCII, or an IP address in its usual form."""
    name = written.lower().removesuffix(".")
    try:
        if name.startswith("["):
            address = ipaddress.IPv6Address(name[1:-1])
            return str(address.ipv4_mapped or address)
        if len(name) <= 253:
            if _ENDS_IN_NUMBER.fullmatch(name):  # resolvers read 0x7f.1 as an address too
                return str(ipaddress.IPv4Address(name))
            encoded = name if name.isascii() else name.encode("idna").decode()
            # The two IDNA standards agree only on names that survive the round trip.
            if _NAME.fullmatch(encoded) and name in (encoded, encoded.encode().decode("idna")):
                return encoded
    except ValueError:
        pass
    raise ValueError("the host is neither a plain name nor an IP address in its usual form")


def destination(entry: str | JsonObject) -> Destination:
    """One entry of `network`."""
    written = entry if isinstance(entry, str) else entry["host"]
    keys = {} if isinstance(entry, str) else entry
    wildcard = "*." if written.startswith("*.") else ""
    match = re.fullmatch(_HOST_AND_PORT, written.removeprefix(wildcard))
    advice = 'Write host, host:port, "*.host" or "[::1]:port", with no scheme or path.'
    if not match or not 0 < int(match["port"] or 80) < 65536:
        raise ValueError(f"{written!r} is not a destination. {advice}")
    try:
        name = host_name(wildcard.replace("*", "any") + match["host"])
    except ValueError as error:
        raise ValueError(f"in {written!r}, {error}. {advice}") from None
    ports = (int(match["port"]),) if match["port"] else (80, 443)
    requests, inspect = tuple(map(_request, keys.get("requests", ()))), keys.get("inspect", True)
    if requests and not inspect:
        raise ValueError("`requests` cannot be enforced with `inspect: false`. Keep one.")
    name = "*" + name.removeprefix("any") if wildcard else name
    return Destination(name, ports, keys.get("private", False), requests, inspect)


def credential_hosts(written: str | list[str]) -> tuple[Destination, ...]:
    """Where a credential may be sent. Without a port, that is any port that `network` grants."""
    hosts = [written] if isinstance(written, str) else written
    return tuple(
        destination(host) if re.search(r":\d+$", host) else replace(destination(host), ports=())
        for host in hosts
    )


def _request(written: str) -> tuple[str, str]:
    if not (match := _REQUEST.fullmatch(written.strip())):
        advice = 'Write a method and a path with no query, such as "GET /v1/orders/*".'
        raise ValueError(f"{written!r} is not a request. {advice}")
    return match[1].upper(), unquote(match[2] or "/*")


def within(workdir: str, path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it, once links and `..` are followed."""
    if len(path) + len(folder) > MAX_PATH or _NOT_A_PLAIN_PATH.match(path):
        raise ValueError("within() needs a plain path: no '~', no URL, and not this long")
    folder = os.path.realpath(os.path.join(workdir, os.path.expanduser(folder)))
    joined = os.path.join(workdir, path)
    # The kernel follows a link before "..", and many programs drop ".." first.
    readings = {joined, os.path.normpath(joined)}
    answers = {_below(_resolved(reading), folder) for reading in readings}
    if len(answers) > 1 or any(map(_PER_PROCESS.match, readings)):
        raise ValueError("within() was given a path that leads to more than one place")
    return answers.pop()


def moved(path: str, workdir: str, copy: str) -> str:
    """An absolute path into `workdir`, as the same place in its copy. Any other stays as it is."""
    for folder in (os.path.realpath(workdir), os.path.normpath(workdir)):
        if inside(path, folder):
            return copy + path[len(folder) :]
    return path


def _resolved(path: str) -> str:
    """At a loop of links, realpath silently steps over it."""
    resolved = os.path.realpath(path)
    try:
        os.stat(path)
    except OSError as error:
        if error.errno == errno.ELOOP or os.path.realpath(resolved) != resolved:
            raise ValueError("within() was given a path with a loop of links") from None
    return resolved


def _below(path: str, folder: str) -> bool:
    if inside(path, folder):
        return True
    # macOS and Windows open "SECRETS" as "secrets".
    ancestor = PurePath(*PurePath(path).parts[: len(PurePath(folder).parts)])
    try:
        return os.path.samefile(ancestor, folder)
    except OSError:
        return False
