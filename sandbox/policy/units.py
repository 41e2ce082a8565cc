"""Durations and sizes, as a policy writes them."""

import re

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_BYTES = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_QUANTITY = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?)\s*([a-z]*)")


def seconds(written: str | float) -> float:
    return _quantity(written, _SECONDS, "a duration, such as 10s")


def byte_count(written: str | float) -> int:
    return max(1, round(_quantity(written, _BYTES, "a size, such as 512MB")))


def memory(written: str | float) -> int:
    if (count := byte_count(written)) < 1e6:
        raise ValueError(f"no tool runs in {count} bytes of memory. Write a size such as 512MB.")
    return count


def _quantity(written: str | float, units: dict[str, float], expected: str) -> float:
    factors = {"": 1.0} | {unit.lower(): factor for unit, factor in units.items()}
    match = _QUANTITY.fullmatch(str(written).strip().lower())
    if not match or match[2] not in factors:
        raise ValueError(f"{written!r} is not {expected}. The units are {', '.join(units)}.")
    if not float(match[1]):
        raise ValueError(f"{written!r} must be more than zero.")
    return float(match[1]) * factors[match[2]]
