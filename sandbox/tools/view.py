"""A tool's view of the environment and of `.env`. This runs in the tool's own process.

A variable that the application has and the tool lacks would send the tool to its code's default,
so reading one fails the call. This guards against mistakes only: the values are not here at all.
"""

import os
import sys
from collections import UserDict
from contextlib import suppress

from sandbox.isolation.child.loading import AfterImport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping
    from typing import Any

_PLUMBING = ("os", "collections", "collections.abc", __name__)


class NotGranted(BaseException):
    """Not an `Exception`, so that the tool's own error handling does not carry on without it."""


class View:
    def __init__(
        self,
        withheld: Mapping[str, str],
        dotenv_path: str,
        dotenv: Mapping[str, str | None],
    ) -> None:
        self.withheld = withheld  # each name with its kind: "setting", "secret" or "machine"
        self._dotenv_path = dotenv_path
        self._dotenv = dotenv  # every name in the file; a withheld one has no value
        self._application_folder = os.getcwd()
        self.is_importing = True
        self._failure: str | None = None

    def install(self) -> None:
        view = self

        class Environ(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, name: Any) -> Any:
                try:
                    return super().__getitem__(name)
                except KeyError:
                    view.read([os.fsdecode(name)])
                    raise

        for environ in (os.environ, getattr(os, "environb", os.environ)):
            environ.__class__ = Environ
        os.environ.pop("PYTHON_DOTENV_DISABLED", None)
        os.putenv("PYTHON_DOTENV_DISABLED", "1")  # child programs have no view of the file
        patches = {"dotenv.main": self._patch_dotenv, "pydantic_settings": self._patch_pydantic}
        sys.meta_path.insert(0, AfterImport(patches))

    def read(self, names: Iterable[str]) -> None:
        """Libraries may look for what describes the machine, and do without it."""
        asked = self.withheld.keys() & names
        if missed := [n for n in asked if self.withheld[n] != "machine" or _asked_by_project()]:
            self._fail(self.advice(missed))

    def check(self) -> None:
        """Raises again what a bare `except`, or another thread, has swallowed."""
        if self._failure:
            raise NotGranted(self._failure) from None

    def advice(self, names: Iterable[str]) -> str:
        names = sorted(names)
        secrets = [name for name in names if self.withheld[name] == "secret"]
        settings = [name for name in names if name not in secrets]
        lines = [f"`settings: [{', '.join(settings)}]` to the policy"] * bool(settings)
        lines += [f"`secrets: [{', '.join(secrets)}]` to the tool"] * bool(secrets)
        unused = " A secret that it reads but never uses needs only a line under `credentials`."
        return (
            f"The tool's code reads {', '.join(names)}, which the application has and the policy "
            f"does not pass on. Add {', and '.join(lines)}.{unused * bool(secrets)}"
        )

    def _fail(self, why: str) -> None:
        self._failure = self._failure or why
        self.check()

    def _is_the_policys(self, file: str | os.PathLike[str]) -> bool:
        """Fails for another file of settings, unless the tool reads it as the application would."""
        here, there = (
            os.path.realpath(os.path.join(folder, os.path.expanduser(file)))
            for folder in ("", self._application_folder)
        )
        if self._dotenv_path != there and os.path.isfile(there):
            with suppress(OSError), open(there, "rb"):
                if here == there:
                    return False
            self._fail(
                f"The tool's code reads {there}, but only the .env beside the policy is passed on. "
                f"Move its lines to {self._dotenv_path}, or make that a link to it."
            )
        return self._dotenv_path in (here, there)

    def _patch_dotenv(self, module: Any) -> None:
        parse, load = module.DotEnv.dict, module.DotEnv.set_as_environment_variables

        def values(file: Any) -> Any:
            is_passed_on = file.dotenv_path and self._is_the_policys(file.dotenv_path)
            return _Dotenv(self, self._dotenv) if is_passed_on else parse(file)

        def load_unless_done(file: Any) -> Any:
            # The application ran the same import, so its environment already shows the effect.
            return self.is_importing or load(file)

        module.DotEnv.dict, module.DotEnv.set_as_environment_variables = values, load_unless_done

    def _patch_pydantic(self, module: Any) -> None:
        """It copies the whole environment, and then looks each field up in the copy."""
        collect = module.EnvSettingsSource.__call__

        def collect_or_fail(source: Any) -> Any:
            files = getattr(source, "env_file", None) or ()
            for file in [files] if isinstance(files, str | os.PathLike) else files:
                self._is_the_policys(file)
            asked = source.env_vars = _Recording(source.env_vars)
            found = collect(source)
            joint = source.env_nested_delimiter
            starts = tuple(name + joint for name in asked.names) if joint else ()
            lacking = self.withheld.keys() - os.environ.keys()
            spelled = {name: name if source.case_sensitive else name.lower() for name in lacking}
            if missed := [
                n for n, s in spelled.items() if s in asked.names or s.startswith(starts)
            ]:
                self._fail(self.advice(missed))
            return found

        module.EnvSettingsSource.__call__ = collect_or_fail


class _Dotenv(UserDict[str, "str | None"]):
    def __init__(self, view: View, values: Mapping[str, str | None]) -> None:
        self._view, self._lacking = view, view.withheld.keys() & values
        self.data = {name: value for name, value in values.items() if name not in self._lacking}

    def __contains__(self, name: object) -> bool:
        self._view.read(self._lacking & {name})
        return name in self.data

    def __missing__(self, name: str) -> None:
        self._view.read(self._lacking & {name})
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        if _asked_by_project():  # for a copy, in which nothing would be missed any more
            self._view.read(self._lacking)
        return iter(self.data)

    def copy(self) -> Any:
        return dict(self)

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}


class _Recording(dict[str, object]):
    def __init__(self, values: Mapping[str, object]) -> None:
        super().__init__(values)
        self.names: set[str] = set()

    def get(self, name: str, default: object = None) -> object:
        self.names.add(name)
        return super().get(name, default)


def _asked_by_project() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    libraries = ("<frozen", os.path.dirname(os.path.dirname(__file__)), *sys.path)
    return not frame.f_code.co_filename.startswith(libraries)
