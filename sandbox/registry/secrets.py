"""The values that `secrets:` names, and keeping them out of text."""

import base64
import json
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from urllib.parse import quote, quote_plus

from sandbox.models import Json
from sandbox.policy import Policy
from sandbox.text import did_you_mean
from sandbox.tools.secrecy import PASSWORD_IN_URL, looks_secret

SHORTEST = 4  # scrubbing anything shorter would mangle ordinary text


class Secrets:
    """Values come from the environment, or else from the `.env` beside the policy."""

    def __init__(self, policy: Policy, *, required: bool) -> None:
        self._policy = policy
        self.values: dict[str, str] = {}
        for holder in (*policy.servers.values(), *policy.tools.values()):
            for index, name in enumerate(holder.secrets):
                if len(value := self.variables.get(name, "")) >= SHORTEST:
                    self.values[name] = value
                elif required:
                    raise policy.error((*holder.where, "secrets", index), self._advice(name))
        spellings = {form: name for name, value in self.values.items() for form in _forms(value)}
        self._spellings = sorted(spellings.items(), key=lambda pair: -len(pair[0]))

    @cached_property
    def variables(self) -> Mapping[str, str]:
        path = self._policy.path.with_name(".env")
        if not path.is_file():
            return dict(os.environ)
        from dotenv import dotenv_values

        try:
            saved = dotenv_values(path, encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise self._policy.error((), f"{path} cannot be read as UTF-8: {error}") from None
        return {name: value for name, value in saved.items() if value} | dict(os.environ)

    def of_the_host(self) -> dict[str, str]:
        """The policy's secrets, and every other variable that looks like one."""
        undeclared = {n: value for n, value in self.variables.items() if looks_secret(n, value)}
        return undeclared | self.values

    def without_halves(self, before: str, after: str) -> tuple[str, str]:
        """The two sides of a cut, less any part of a secret that touches it."""
        lost_before = lost_after = 0
        for spelling, _ in self._spellings:
            for length in range(1, len(spelling)):
                if before.endswith(spelling[:length]):
                    lost_before = max(lost_before, length)
                if after.startswith(spelling[-length:]):
                    lost_after = max(lost_after, length)
        return before[: len(before) - lost_before], after[lost_after:]

    def scrub(self, text: str) -> str:
        for spelling, name in self._spellings:
            text = text.replace(spelling, f"[secret {name}]")
        return text

    def named_in(self, value: Json) -> str | None:
        text = json.dumps(value, ensure_ascii=False) if self._spellings else ""
        return next((name for spelling, name in self._spellings if spelling in text), None)

    def _advice(self, name: str) -> str:
        if self.variables.get(name):
            return f"{name} is too short to be kept secret. If it is not one, move it to `env:`."
        return (
            f"The secret {name} is not set. Set it in the environment, or in the .env beside "
            f"this file.{did_you_mean(name, self.variables)}"
        )


def _forms(value: str) -> Iterator[str]:
    """The ways in which honest code prints a value. Hostile code can always find another."""
    yield from (value, json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1])
    yield from (repr(value)[1:-1], quote(value), quote(value, safe=""), quote_plus(value))
    if (password := PASSWORD_IN_URL.search(value)) and len(password[1]) >= 3 * SHORTEST:
        yield password[1]
    data = value.encode()
    yield data.hex()
    if len(data) >= 2 * SHORTEST:
        # Base64 spells it in three ways, by what comes before. The ragged ends are left out.
        for start in range(3):
            whole = data[start : start + (len(data) - start) // 3 * 3]
            yield base64.b64encode(whole).decode()
