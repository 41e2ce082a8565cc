"""Which changes to a tool leave its requests and approvals valid.

They outlive a new description or timeout, and narrower grants. Any other change voids them.
"""

import json
from dataclasses import asdict, fields

from sandbox.grants import Destination, inside
from sandbox.models import Json, JsonObject
from sandbox.registry import Offer
from sandbox.store.records import digest

_COMPARED = ("files", "network", "secrets", "limits", "credentials")
_FREE_LIMITS = ("timeout", "cpu")


def terms_of(offer: Offer) -> JsonObject:
    grants, files = offer.grants, offer.grants.files
    # Every other field must stay the same, so that no new kind of grant is forgotten.
    fixed = {f.name: getattr(grants, f.name) for f in fields(grants) if f.name not in _COMPARED}
    tool = [offer.name, _without_prose(offer.schema), offer.identity, offer.isolation, fixed]
    credentials = [
        f"{c.name} for {host}" for c in grants.credentials if c.usable for host in c.hosts
    ]
    terms = {
        "fixed": digest(json.dumps(tool, sort_keys=True, default=repr)),
        "files": asdict(files),
        "network": list(map(asdict, grants.network)),
        "secrets": [*grants.secrets, *credentials],
        "limits": {n: most for n, most in asdict(grants.limits).items() if n not in _FREE_LIMITS},
    }
    return dict(json.loads(json.dumps(terms)))


def within(new: JsonObject, old: JsonObject) -> bool:
    return (
        new["fixed"] == old["fixed"]
        and _files_within(new["files"], old["files"])
        and all(any(_host_within(n, o) for o in old["network"]) for n in new["network"])
        and set(new["secrets"]) <= set(old["secrets"])
        and all(most <= old["limits"].get(name, 0) for name, most in new["limits"].items())
    )


def _files_within(new: JsonObject, old: JsonObject) -> bool:
    granted = new["read"] + new["write"]
    # Hidden paths outside the grants, such as the store, change nothing and differ by machine.
    hidden = {p for p in old["hide"] if "**" in p or any(_meet(p, grant) for grant in granted)}
    others = new.keys() - {"read", "write", "hide", "forbid"}
    return (
        all(any(inside(path, o) for o in old["read"] + old["write"]) for path in new["read"])
        and all(any(inside(path, o) for o in old["write"]) for path in new["write"])
        and hidden <= set(new["hide"])
        and set(old["forbid"]) <= set(new["forbid"])
        and all(new[name] == old.get(name) for name in others)
    )


def _meet(hidden: str, grant: str) -> bool:
    """The last part of a hidden path may be a pattern, so it is judged by its folder."""
    is_pattern = any(mark in hidden for mark in "*?[")
    above = hidden.rpartition("/")[0] if is_pattern else hidden
    return inside(hidden, grant) or inside(grant, above)


def _host_within(new: JsonObject, old: JsonObject) -> bool:
    requests = new["requests"] and all(each in old["requests"] for each in new["requests"])
    return bool(
        Destination(old["host"]).names(new["host"])
        and set(new["ports"]) <= set(old["ports"])
        and (requests or not old["requests"])
        and new["private"] <= old["private"]
        and new["inspect"] >= old["inspect"]
    )


def _without_prose(schema: Json) -> Json:
    if isinstance(schema, list):
        return list(map(_without_prose, schema))
    if not isinstance(schema, dict):
        return schema
    prose = (name for name in ("description", "title") if isinstance(schema.get(name), str))
    return {name: _without_prose(schema[name]) for name in schema.keys() - prose}
