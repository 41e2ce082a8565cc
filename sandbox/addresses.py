"""Which names and addresses a `network` grant covers."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from sandbox.grants import Destination

NOT_LISTED = "is not a destination that this tool may reach"
PRIVATE = "resolves to a private, loopback or link-local address, which this tool may not reach"

_CARRY_IPV4 = (ip_network("64:ff9b::/96"), ip_network("::/96"))  # NAT64, and a retired form


def canonical(address: str) -> str:
    parsed = ip_address(address.partition("%")[0])
    return str(getattr(parsed, "ipv4_mapped", None) or parsed)


def listed(network: Sequence[Destination], host: str) -> list[Destination]:
    return [destination for destination in network if destination.names(host)]


def objection(network: Sequence[Destination], host: str, address: str, port: int) -> str | None:
    """Why `address`, which `host` resolved to, may not be reached on `port`, if it may not."""
    address = canonical(address)
    if any(port in match.ports for match in listed(network, address)):
        return None
    matches = [match for match in listed(network, host) if port in match.ports]
    if not matches:
        return NOT_LISTED
    parsed = ip_address(address)
    is_meant = any(match.private for match in matches) or (
        host == "localhost" and parsed.is_loopback
    )
    return None if is_meant or _is_public(parsed) else PRIVATE


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if any(address in network for network in _CARRY_IPV4):
            return _is_public(IPv4Address(address.packed[-4:]))
        if address.is_site_local or address.sixtofour or address.teredo:
            return False
    return address.is_global and not address.is_multicast
