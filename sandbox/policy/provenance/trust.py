"""The policy's `trust`: hosts and mail addresses that always vouch."""

import re
from dataclasses import dataclass

from sandbox.grants import Destination
from sandbox.policy import addresses

# No user name, and nothing after the host that a reader or the site could take for another link.
_PLAIN_LINK = re.compile(
    r"(?:https?://)?(?P<host>[\w.-]+)(?::\d+)?(?!.*(?:(?:/|%2f){2}|%25))(?:[/?#][\w/.~%=&?#+-]*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Trusted:
    site: Destination
    mailbox: str | None  # None for a web site, and empty for every address of the domain

    def covers(self, value: str) -> bool:
        try:
            if self.mailbox is None:
                link = _PLAIN_LINK.fullmatch(value)
                return link is not None and self.site.names(addresses.host_name(link["host"]))
            name = value.partition("@")[0].lower()
            is_bare = addresses.mailbox(value) == value
            return (
                is_bare and self.mailbox in ("", name) and self.site.names(addresses.domain(value))
            )
        except ValueError:
            return False


def trusted(written: str) -> Trusted:
    mailbox, at, host = written.rpartition("@")
    try:
        site = addresses.destination(host)
        if ":" not in written and "*" not in mailbox:
            return Trusted(site, mailbox.lower() if at else None)
    except ValueError:
        pass
    raise ValueError(
        f'{written!r} is neither a host nor an address. Write example.com, "*.example.com", '
        '"@example.com" or ann@example.com, with no scheme, port or path.'
    )
