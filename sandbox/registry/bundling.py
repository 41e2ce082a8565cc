"""Makes the user's tools ready for their templates, and says at start-up what they would lack."""

import pickle  # nosec B403  # only written here
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType

from sandbox.grants import Grants
from sandbox.isolation.backend import Code
from sandbox.policy import ToolPolicy
from sandbox.registry import package_data
from sandbox.registry.resolver import GrantResolver
from sandbox.registry.source_code import variables_read
from sandbox.registry.sources import Project, search_path
from sandbox.tools.bundle import Bundle
from sandbox.tools.entry import Entry
from sandbox.tools.packing import Packer
from sandbox.tools.variables import functions_of, imported_late
from sandbox.tools.view import View


@dataclass(eq=False)
class Group:
    """Tools that share a template: those of one module, with the same grants and the same data."""

    project: Project
    grants: Grants
    view: View
    pickles: dict[str, bytes] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)  # that they may import


class Bundler:
    def __init__(self, resolver: GrantResolver) -> None:
        self._resolver = resolver
        self._groups: dict[object, list[Group]] = {}
        secrets = resolver.secrets.of_the_host.values()
        self._data = cache(
            lambda folder: package_data.find(folder, resolver.files.writable, secrets)
        )

    def add(self, tool: ToolPolicy, entry: Entry, grants: Grants, project: Project) -> Group:
        environment = self._resolver.environment
        masks, withheld = environment.masks(grants.secrets), environment.withheld_values(grants)
        packed = Packer(project.modules, project.homes, withheld, masks, grants.secrets).pack(
            tool.name, entry
        )
        functions = functions_of(entry.function, project.modules)
        home = functions[-1].__module__ if functions else tool.name
        similar = self._groups.setdefault((project, home, packed.carried), [])
        if not (group := next((each for each in similar if each.grants == grants), None)):
            similar.append(group := Group(project, grants, environment.view(grants)))
        self._check_variables(tool, group, packed.modules, functions)
        group.pickles[tool.name] = packed.data
        group.modules |= packed.modules | imported_late(functions)
        return group

    def code(self, group: Group) -> Code:
        project = group.project
        folders = tuple(sorted(project.packages(group.modules)))
        return Code(
            pickle.dumps(Bundle(group.view, group.pickles)),
            tuple(search_path()[0]),
            project.modules,
            project.sources,
            data=tuple(file for folder in folders for file in self._data(folder)),
            folders=folders,
            is_users=True,
        )

    def _check_variables(
        self, tool: ToolPolicy, group: Group, modules: Iterable[str], functions: list[FunctionType]
    ) -> None:
        """What the text does not show is caught when it is read."""
        source, withheld = group.project.source, group.view.withheld
        at_start = source.variables_at_import(source.with_imports(modules, late=False))
        missing = {name for name in at_start if withheld.get(name, "machine") != "machine"}
        # In a call, a secret may be wanted on some paths only, so it is not asked for yet.
        in_call = [node for f in functions for node in source.function(f.__module__, f.__code__)]
        missing |= {name for name in variables_read(in_call) if withheld.get(name) == "setting"}
        if missing:
            raise self._resolver.policy.error(tool.where, group.view.advice(missing))
