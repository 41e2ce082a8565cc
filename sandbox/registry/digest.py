"""What an approval is bound to: the tool's definition, its code and its grants."""

import hashlib
import json
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from sandbox.grants import inside

if TYPE_CHECKING:
    from sandbox.registry.offer import Offer


def digest_of(offer: "Offer") -> str:
    grants, files = offer.grants, offer.grants.files
    # Hidden paths outside every grant, such as the store, change nothing and differ by machine.
    granted = files.read + files.write
    hide = tuple(p for p in files.hide if "**" in p or any(inside(p, g) for g in granted))
    # Every field counts, so that a new kind of grant cannot be forgotten. A key may be rotated.
    reach = {field.name: getattr(grants, field.name) for field in fields(grants)}
    reach |= {"files": replace(files, hide=hide), "secrets": sorted(grants.secrets)}
    parts = [offer.name, offer.description, offer.schema, offer.identity, offer.isolation, reach]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()
