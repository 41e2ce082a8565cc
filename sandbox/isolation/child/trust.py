"""Lets Python clients that bring their own list of authorities, as Stripe's does, use the proxy."""

from __future__ import annotations

import ssl

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(certificate: str) -> None:
    load = ssl.SSLContext.load_verify_locations

    def load_with_ours(context: ssl.SSLContext, *places: Any, **named: Any) -> None:
        load(context, *places, **named)
        load(context, certificate)

    ssl.SSLContext.load_verify_locations = load_with_ours  # type: ignore[assignment,method-assign]
