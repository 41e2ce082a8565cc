"""What each tool is given of the environment and `.env`: values, placeholders, or nothing."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from sandbox.grants import Credential, Grants, placeholder
from sandbox.policy import Policy, ServerPolicy, ToolPolicy
from sandbox.redaction import looks_secret, masked
from sandbox.registry.secrets import Secrets
from sandbox.text import did_you_mean
from sandbox.tools.view import View

# These describe the machine, the terminal or the application's own tooling. A confined process has
# its own or none, so no pattern in `settings` matches them, and libraries may do without them.
MACHINE = re.compile(
    r"""(PATH|HOME|USER|USERNAME|LOGNAME|LNAME|SHELL|PWD|OLDPWD|HOSTNAME|TMPDIR|TMP|TEMP|TZ|TZDIR
    |LANG|LANGUAGE|TERM|COLORTERM|COLUMNS|LINES|NO_COLOR|FORCE_COLOR|DISPLAY|WAYLAND_DISPLAY|EDITOR
    |VISUAL|PAGER|BROWSER|CI|GITHUB_ACTIONS|VIRTUAL_ENV|MPLBACKEND|SSLKEYLOGFILE|NETRC|RES_OPTIONS
    |SSL_CERT_(FILE|DIR)|(REQUESTS|CURL|AWS)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|(?i:(https?|all|no)_proxy)
    |SANDBOX_(STORE|KEY\w*)|LANGCHAIN_(TRACING\w*|API_KEY|PROJECT|ENDPOINT)|AWS_EXECUTION_ENV
    |PYTHON[A-Z]+|(LC|LD|XDG|TERM|TTY|CLICOLOR|CONDA|PYENV|PIP|UV|PYTEST|COVERAGE|COV_CORE|PYCHARM
    |PYDEVD|VSCODE|JPY|JUPYTER|OMP|KMP|MKL|OPENBLAS|OTEL|LANGSMITH|KUBERNETES)_\w+)""",
    re.VERBOSE,
)
_REFERENCE = re.compile(r"\$(\$)(?=\{)|\$\{(\w+)(?::-([^}]*))?\}")
_URL = re.compile(r"([\w+.-]+)://(/?)")


class Environment:
    def __init__(self, policy: Policy, secrets: Secrets, *, confines: bool, dry: bool) -> None:
        self._policy, self._secrets, self._confines, self._dry = policy, secrets, confines, dry
        self._placeholders = {name: self._placeholder(name) for name in secrets.names}

    def of(self, holder: ToolPolicy | ServerPolicy, *, is_own: bool) -> dict[str, Any]:
        """Its `env`, `secrets` and `credentials`, for Grants. Own tools get the shared view too."""
        values = self._secrets.values
        in_host = holder.url if isinstance(holder, ServerPolicy) else holder.runs_in == "host"
        # Only a confined process has the proxy before it, so any other needs the value itself.
        bound = self._policy.credentials if self._confines and not in_host else {}
        kept_back = {v: self._placeholders[name] for name, v in values.items() if name in bound}
        secrets = {
            name: masked(values[name], kept_back) if name in values else ""
            for name in holder.secrets
        } | {n: self._placeholders[n] for n in holder.secrets if n in bound or self._is_per_run(n)}
        masks = self.masks(secrets)
        shared = self._settings | self._placeholders if is_own else {}
        own = {name: self._expand(holder, name) for name in holder.env}
        env = {n: masked(v, masks) for n, v in (shared | own).items() if n not in secrets}
        credentials = tuple(
            Credential(name, values.get(name), hosts, name in holder.secrets)
            for name, hosts in bound.items()
            if any(a.names(b.host) or b.names(a.host) for a in hosts for b in holder.network)
        )
        return {"env": env, "secrets": secrets, "credentials": credentials}

    def masks(self, granted: Mapping[str, str]) -> dict[str, str]:
        """The policy's secrets that a tool with these `secrets` may not hold, with placeholders."""
        longest_first = sorted(self._secrets.values.items(), key=lambda pair: -len(pair[1]))
        held = "\0".join(granted.values())
        return {
            value: self._placeholders[name] for name, value in longest_first if value not in held
        }

    def withheld_values(self, grants: Grants) -> dict[str, str]:
        """The same by name, with the variables that only look like secrets."""
        held = "\0".join([*grants.secrets.values(), *grants.env.values()])
        return {
            name: value for name, value in self._secrets.of_the_host.items() if value not in held
        }

    def view(self, grants: Grants) -> View:
        given, masks = {**grants.env, **grants.secrets}, self.masks(grants.secrets)
        withheld = {name: self._kind(name) for name in self._secrets.variables if name not in given}
        dotenv: dict[str, str | None] = {}
        for name, value in self._secrets.dotenv.items():
            # Where the environment overrides a line of the file, the file still says its own.
            is_plain = (
                name in given and name not in self._placeholders and not looks_secret(name, value)
            )
            is_overridden = is_plain and value != self._secrets.variables[name]
            dotenv[name] = masked(value, masks) if is_overridden else given.get(name)
        return View(withheld, str(self._policy.path.with_name(".env").resolve()), dotenv)

    def _is_per_run(self, name: str) -> bool:
        return name in self._policy.credentials and name not in self._secrets.values

    @cached_property
    def _settings(self) -> dict[str, str]:
        found = {}
        for name, value in self._secrets.variables.items():
            for index, pattern in enumerate(self._policy.settings):
                if pattern == name or (
                    fnmatchcase(name, pattern) and self._kind(name) == "setting"
                ):
                    found[name] = self._checked(name, value, ("settings", index))
        return found

    def _kind(self, name: str) -> str:
        if MACHINE.fullmatch(name):
            return "machine"
        webhook = self._policy.webhook
        is_secret = name in self._secrets.of_the_host or (webhook and webhook.secret == name)
        return "secret" if is_secret else "setting"

    def _expand(self, holder: ToolPolicy | ServerPolicy, key: str) -> str:
        where, variables = (*holder.where, "env", key), self._secrets.variables

        def value_of(reference: re.Match[str]) -> str:
            dollar, name, default = reference.groups()
            if dollar:
                return "$"
            if name in self._placeholders and name not in self._secrets.values:
                return self._placeholders[name]
            if name not in self._placeholders and name in self._secrets.of_the_host:
                problem = f"{name} looks like a secret. Add `secrets: [{name}]`, to keep it one."
                raise self._policy.error(where, problem)
            if name not in variables and default is None and not self._dry:
                advice = did_you_mean(name, variables) or f" Set it, or write ${{{name}:-default}}."
                raise self._policy.error(where, f"{name} is not set.{advice}")
            return self._checked(name, variables.get(name) or default or "", where)

        return _REFERENCE.sub(value_of, holder.env[key])

    def _checked(self, name: str, value: str, where: tuple[str | int, ...]) -> str:
        if "\ufffd" in value:
            raise self._policy.error(where, self._secrets.advice(name))
        return value

    def _placeholder(self, name: str) -> str:
        """That of a URL is a URL, since clients are often made from it when a module loads."""
        value = self._secrets.values.get(name)
        text = placeholder(name, value)
        if name in self._policy.credentials or not (url := _URL.match(value or "")):
            return text
        host = text.lower().replace("_", "-")[:63].strip("-")
        return f"{url[0]}{text}" if url[2] else f"{url[0]}user:{text}@{host}.invalid/0"
