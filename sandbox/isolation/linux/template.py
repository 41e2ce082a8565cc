"""Starts a template's process behind the wall, and tells whether its rules still hold."""

import os
import pickle  # nosec B403  # only written here
import socket
import subprocess  # nosec B404
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from landlockpy import AccessFS

from sandbox.grants import Grants
from sandbox.isolation import job, runtime
from sandbox.isolation.backend import Code
from sandbox.isolation.linux import paths, syscalls
from sandbox.isolation.linux.group import Group
from sandbox.isolation.linux.slots import Slots
from sandbox.isolation.linux.view import View
from sandbox.isolation.linux.worker import KillSwitch
from sandbox.proxy.routes import uses_proxy

# glibc then asks over TCP, which the supervisor can answer.
_RESOLVER = {"RES_OPTIONS": "use-vc attempts:1"}


class Template:
    """Closing `resources` ends the process, and removes its scratch folders."""

    def __init__(
        self, code: Code, grants: Grants, resources: ExitStack, on_cleared: Callable[[], None]
    ) -> None:
        self.snapshot = paths.Snapshot(grants.files)
        self._sources = list(filter(os.path.isfile, [*code.modules.values(), *code.data]))
        self._source_inodes = paths.inodes(self._sources)
        libraries = [*runtime.readable(), *job.zone_files(), *code.path]
        readable = paths.reading(libraries, grants.files.hide)
        rules = [*readable, *paths.writing([os.devnull]), *paths.granted(grants.files)]
        rules += paths.screened(grants.files, with_programs=grants.limits.processes > 0)
        listed = (folder for folder in code.folders if not grants.files.hides(folder))
        rules += (paths.PathRule(folder, AccessFS.READ_DIR) for folder in listed)
        shown = [path for path in self._sources if not grants.files.hides(path)]
        self.slots = Slots(rules, shown, on_cleared)
        resources.callback(self.slots.close)
        self.view = None
        if code.runs_model_code or grants.limits.processes:
            reached = [*libraries, *shown, *code.folders, *grants.files.read, *grants.files.write]
            reached += [grants.workdir, self.slots.for_template]
            self.view = View(grants, reached, shares_run=code.runs_model_code)
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        resources.enter_context(self.control).setblocking(True)
        with theirs, self.slots.template_ruleset() as ruleset:
            process = subprocess.Popen(  # nosec B603  # our own interpreter
                [*job.command("sandbox.isolation.child.template"), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), ruleset.fileno()],
                env={},
                cwd="/",
                start_new_session=True,
            )
            self.process = resources.enter_context(process)
            switch = KillSwitch(process.pid)
            resources.callback(switch.close)
            resources.callback(switch.kill)
            self.group = Group(process.pid, self.slots.for_template, switch.kill)
            resources.callback(self.group.release)
            setup = _setup(code, grants, self.group.scratch, unix=bool(self.view))
            setup["ruleset"] = ruleset.fileno()
        if uses_proxy(grants):
            from sandbox.proxy.client import proxy  # slow to import, and often unused

            resources.enter_context(proxy.get().in_use(job.command("sandbox.proxy.server")))
            setup["environment"] |= proxy.get().trust(grants, self.group.scratch)
        with suppress(BrokenPipeError), process.stdin as pipe:  # type: ignore[union-attr]
            pipe.write(pickle.dumps(setup))

    def has_lost_sources(self) -> bool:
        """Editors save by replacing a file, which is then no longer the one that was granted."""
        return self._source_inodes != paths.inodes(self._sources)


def _setup(code: Code, grants: Grants, scratch: str, *, unix: bool) -> dict[str, Any]:
    has_children = grants.limits.processes > 0
    return job.setup(code, grants, scratch, _RESOLVER) | {
        "filter": syscalls.template_filter(
            network=bool(grants.network),
            processes=has_children,
            unix=unix,
            guards_writes=bool(grants.files.guarded),
            screens=bool(grants.files.screened),
            landlock_sees_truncate=paths.sees_truncate(),
        ),
        "worker_filter": syscalls.worker_filter(processes=has_children),
        "unix": unix,
    }
