"""The values that `secrets:` and `credentials:` name, and keeping them out of text."""

import io
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from pydantic_core import to_json

from sandbox.models import Json
from sandbox.policy import Policy
from sandbox.policy.document import Where
from sandbox.redaction import Scrubber, looks_secret
from sandbox.text import did_you_mean

SHORTEST = 4  # scrubbing anything shorter would mangle ordinary text


class Secrets:
    """Values come from the environment, or else from the `.env` beside the policy."""

    def __init__(self, policy: Policy, *, required: bool) -> None:
        self._policy = policy
        holders = (*policy.servers.values(), *policy.tools.values())
        places: dict[str, Where] = {
            name: (*holder.where, "secrets", index)
            for holder in reversed(holders)
            for index, name in enumerate(holder.secrets)
        } | {name: ("credentials", name) for name in policy.credentials}
        self.names = tuple(places)
        self.values: dict[str, str] = {}
        for name, where in places.items():
            if len(value := self.variables.get(name, "")) >= SHORTEST and "\ufffd" not in value:
                self.values[name] = value
            elif required and (value or name not in policy.credentials):  # or each run brings it
                raise policy.error(where, self.advice(name))
        self._labels = {f"[secret {name}]": name for name in self.values}
        self._scrubber = Scrubber({v: f"[secret {name}]" for name, v in self.values.items()})
        self.scrub, self.without_halves = self._scrubber.text, self._scrubber.without_halves

    @cached_property
    def variables(self) -> Mapping[str, str]:
        return {**self.dotenv, **os.environ}

    @cached_property
    def dotenv(self) -> Mapping[str, str]:
        path = self._policy.path.with_name(".env")
        try:
            return read_dotenv(path)
        except OSError as error:
            raise self._policy.error((), f"{path} cannot be read: {error.strerror}.") from None

    @cached_property
    def of_the_host(self) -> dict[str, str]:
        """The policy's secrets, and every other variable that looks like one."""
        undeclared = {n: value for n, value in self.variables.items() if looks_secret(n, value)}
        return undeclared | self.values

    def named_in(self, value: Json) -> str | None:
        if not self.values:
            return None
        text = to_json(value).decode()
        found = (label for spelling, label in self._scrubber.spellings.items() if spelling in text)
        return self._labels.get(next(found, ""))

    def advice(self, name: str) -> str:
        if "\ufffd" in self.variables.get(name, ""):
            return f"The value of {name} in .env is not UTF-8. Save the file as UTF-8."
        if self.variables.get(name):
            return f"{name} is too short to be kept secret. If it is not one, move it to `env:`."
        return (
            f"The secret {name} is not set. Set it in the environment, or in the .env beside "
            f"this file.{did_you_mean(name, self.variables)}"
        )


def read_dotenv(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    from dotenv import dotenv_values

    data = path.read_bytes()
    # PowerShell writes UTF-16. A byte that is not UTF-8 matters only in a value that is used.
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    saved = dotenv_values(stream=io.StringIO(data.decode(encoding, "replace"), newline=None))
    return {name: value for name, value in saved.items() if value is not None}
