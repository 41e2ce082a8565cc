"""Joins a policy's entry for a server with the way to reach it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from sandbox import extras
from sandbox.grants import Destination, Grants
from sandbox.isolation.backend import BACKENDS
from sandbox.isolation.job import PACKAGE
from sandbox.mcp.installation import Installation
from sandbox.mcp.link import Link, is_per_run
from sandbox.mcp.oauth import Login
from sandbox.models import Isolation
from sandbox.policy import Policy, ServerPolicy
from sandbox.policy.addresses import host

PROCESSES = 16  # unless the policy says otherwise: most servers start a program now and then

_GIT_CONFIG = os.path.join(PACKAGE, "tools", "builtin", "gitconfig")
_PORTS = {"http": 80, "https": 443}
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


def missing_sdk() -> str | None:
    return None if find_spec("mcp") else extras.advice("MCP", "mcp")


def local_link(
    found: Installation,
    grants_in: Callable[[str], Grants],
    isolation: Isolation,
    libraries: Sequence[str],
) -> Callable[[str], Link]:
    def start(run_id: str) -> Link:
        from sandbox.mcp.local import LocalLink

        backend, grants = BACKENDS[isolation](), grants_in(run_id)
        # git stops if it may not read the system's settings, so it gets those of run_command.
        git = {"GIT_CONFIG_SYSTEM": _GIT_CONFIG} if backend.confines else {}
        own = replace(grants, env={**found.env, **git, **grants.env})
        readable = (*libraries, *map(os.path.realpath, found.code))
        return LocalLink(backend.program(found.argv, own, readable), grants.limits.output)

    return start


def login(entry: ServerPolicy, grants: Grants, folder: Path) -> Login | None:
    """None for a server that OAuth cannot apply to."""
    if not entry.url or "authorization" in map(str.lower, entry.headers):
        return None
    settings = dict(entry.oauth)
    if name := settings.get("client_secret"):
        settings["client_secret"] = grants.secrets[name]
    return Login(entry.url, folder, settings)


def remote_link(entry: ServerPolicy, grants: Grants, login: Login | None) -> Callable[[str], Link]:
    def start(run_id: str) -> Link:
        from sandbox.mcp.remote import RemoteLink

        return RemoteLink(str(entry.url), entry.headers, grants, login.stored() if login else None)

    return start


def remote_grants(policy: Policy, entry: ServerPolicy, grants: Grants) -> Grants:
    """The one place that is reached. A grant that would only seem to confine it is refused."""
    for key in ("files", "env"):
        if getattr(entry, key):
            problem = f"A server at a URL runs elsewhere, so `{key}` cannot apply to it. Remove it."
            raise policy.error((*entry.where, key), problem)
    where = (*entry.where, "url")
    try:
        url = urlsplit(str(entry.url))
        place = Destination(host(str(entry.url)), (url.port or _PORTS[url.scheme],))
    except ValueError as error:
        raise policy.error(where, f"This URL cannot be used: {error}.") from None
    if url.username or url.password:
        raise policy.error(where, "Keep the password out of the URL. Send it with `headers`.")
    if grants.secrets and url.scheme == "http" and place.host not in _THIS_MACHINE:
        raise policy.error(where, "Its secrets would cross the network unencrypted. Use https.")
    for name in grants.secrets.keys() & policy.credentials.keys():
        if not any(_covers(bound, place) for bound in policy.credentials[name]):
            raise policy.error(where, f"`credentials` does not let {name} go to {place}.")
        if entry.shared and is_per_run(name, grants):
            problem = f"Each run brings its own {name}, so runs cannot share a session."
            raise policy.error((*entry.where, "shared"), problem)
    if entry.network and not any(_covers(listed, place) for listed in entry.network):
        problem = f"The server is at {place}, which is not listed here. Remove `network`."
        raise policy.error((*entry.where, "network"), problem)
    return replace(grants, network=(place,))


def _covers(listed: Destination, place: Destination) -> bool:
    return listed.names(place.host) and place.ports[0] in (listed.ports or place.ports)
