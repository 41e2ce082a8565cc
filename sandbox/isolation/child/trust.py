"""Lets Python clients that bring their own list of authorities, as Stripe's does, use the proxy."""

import encodings.idna  # noqa: F401  # these two load once here, and not in every worker
import netrc  # noqa: F401
import ssl
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(certificate: str) -> None:
    load = ssl.SSLContext.load_verify_locations

    def load_with_ours(context: ssl.SSLContext, *places: Any, **named: Any) -> None:
        load(context, *places, **named)
        load(context, certificate)

    ssl.SSLContext.load_verify_locations = load_with_ours  # type: ignore[assignment,method-assign]
    # OpenSSL sets itself up in its first handshake, which each worker is thus spared.
    client = ssl.create_default_context(cafile=certificate)
    with suppress(ssl.SSLWantReadError):
        client.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="a").do_handshake()
