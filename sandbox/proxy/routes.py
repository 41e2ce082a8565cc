"""Which connections go through the proxy, and what it is told of each."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from ipaddress import ip_address

from sandbox.addresses import listed
from sandbox.grants import Credential, Grants

# Ports that are registered for mail, directories, databases and queues. They serve no web sites.
NOT_WEB = {22, 25, 110, 143, 389, 465, 587, 636, 993, 995, 1433, 1521, 1883, 3306, 4222, 5432}
NOT_WEB |= {5671, 5672, 6379, 6380, 6432, 7687, 8883, 9042, 9092, 9093, 11211, 27017}
# Programs read one or another of these for a file of the certificates that they trust.
TRUST_VARIABLES = """
    SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO AWS_CA_BUNDLE
    PIP_CERT CARGO_HTTP_CAINFO HTTPLIB2_CA_CERTS GRPC_DEFAULT_SSL_ROOTS_FILE_PATH
""".split()
UNINSPECTED = (
    "If its client needs that, give the host `inspect: false` under `network`, and no "
    "`credentials` or `requests`"
)
UNBOUND = "To allow that, take the key out of `credentials` and keep it in the tool's `secrets`"


class Refused(Exception):
    """Its text follows the host's name, and goes to the tool, the model and the log."""


@dataclass(frozen=True, slots=True)
class Site:
    """A listed name, and what the policy says of requests to it."""

    name: str
    inspect: bool
    requests: tuple[tuple[str, str], ...]  # empty allows all
    credentials: tuple[Credential, ...]  # those that are bound to it

    @property
    def is_guarded(self) -> bool:
        return bool(self.requests or self.credentials)


@dataclass(frozen=True, slots=True)
class Route:
    address: str
    port: int
    sites: tuple[Site, ...]  # the listed names that led to this address
    authorities: tuple[str, ...]  # files of certificates to trust, beside the system's
    run: str = ""  # connections to a host are kept for one run only

    @property
    def is_loopback(self) -> bool:
        return ip_address(self.address).is_loopback

    def site(self, name: str) -> Site:
        for site in self.sites:
            if site.name == name.lower().removesuffix("."):
                return site
        raise Refused(f"was asked for the site {name[:100]!r}, which this tool may not reach there")


def route(
    grants: Grants,
    names: Iterable[str],
    address: str,
    port: int,
    run: str = "",
    secrets: Mapping[str, str] = {},
) -> Route | None:
    """None if there is nothing to check. `secrets` are the run's own."""
    found = (_site(grants, secrets, name, port) for name in dict.fromkeys([*names, address]))
    sites = tuple(filter(None, found))
    # An entry for an address opens every site at that address.
    is_open = port in NOT_WEB or any(_is_address(site.name) for site in sites)
    if is_open and not any(site.is_guarded for site in sites):
        return None
    return Route(address, port, sites, authorities(grants), run)


def uses_proxy(grants: Grants) -> bool:
    return any(_routes(grants))


def inspected(grants: Grants) -> list[bool]:
    """For each host and port of the grants, whether TLS to it ends at the proxy."""
    return [found is not None and found.sites[0].inspect for found in _routes(grants)]


def _routes(grants: Grants) -> Iterator[Route | None]:
    for entry in grants.network:
        # A credential may be bound to one of the names that a pattern covers.
        bound = (host.host for credential in grants.credentials for host in credential.hosts)
        for name in (entry.host, *filter(entry.names, bound)):
            yield from (route(grants, (), name, port) for port in entry.ports)


def _site(grants: Grants, secrets: Mapping[str, str], name: str, port: int) -> Site | None:
    if not (entries := [entry for entry in listed(grants.network, name) if port in entry.ports]):
        return None
    credentials = tuple(
        replace(credential, value=secrets.get(credential.name, credential.value))
        for credential in grants.credentials
        if any(port in (host.ports or [port]) for host in listed(credential.hosts, name))
    )
    # Entries add up, so one that allows every request lifts the limits of another.
    is_limited = all(entry.requests for entry in entries)
    requests = tuple(request for entry in entries for request in entry.requests if is_limited)
    inspect = bool(credentials) or all(entry.inspect for entry in entries)
    return Site(name, inspect, requests, credentials)


def authorities(grants: Grants) -> tuple[str, ...]:
    """The files of certificates that the application's environment or the tool's `env` names."""
    own = (os.path.join(grants.workdir, grants.env[n]) for n in TRUST_VARIABLES if n in grants.env)
    named = {*own, *map(os.environ.get, TRUST_VARIABLES)}
    return tuple(sorted(os.path.abspath(path) for path in named if path and os.path.isfile(path)))


def _is_address(name: str) -> bool:
    try:
        return name == "localhost" or bool(ip_address(name))
    except ValueError:
        return False
