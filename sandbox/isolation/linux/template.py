"""The host's end of one template: starts it, keeps workers ready, and clears up after them."""

import logging
import math
import os
import pickle  # nosec B403  # only written here
import resource
import select
import socket
import subprocess  # nosec B404
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress

from sandbox.errors import IsolationError
from sandbox.forks import PerProcess
from sandbox.grants import Grants
from sandbox.isolation import job, runtime
from sandbox.isolation.backend import Code
from sandbox.isolation.child import kernel, messages
from sandbox.isolation.linux import paths, syscalls
from sandbox.isolation.linux.group import Group
from sandbox.isolation.linux.procfs import read_fields
from sandbox.isolation.linux.slots import Slot, Slots
from sandbox.isolation.linux.supervisor import Supervisor
from sandbox.isolation.linux.worker import Worker

SPARE_WORKERS = 2
IDLE_SECONDS = 300
_DESCRIPTORS = 20  # that the host holds for an idle template and its spare workers

# glibc then asks over TCP, which the supervisor can answer.
_RESOLVER = {"RES_OPTIONS": "use-vc attempts:1"}

log = logging.getLogger(__name__)

_running: PerProcess[set["Template"]] = PerProcess(set)


class Template:
    """Callers `take` and `finish` workers. All else happens on this template's own thread."""

    def __init__(self, code: Code, grants: Grants, spare: int = SPARE_WORKERS) -> None:
        self.snapshot = paths.Snapshot(grants.files)
        self.inherited_memory = 0
        self.has_started = False
        self.problem: str | None = None  # why it hands out no more workers
        self._code, self._grants, self._spare = code, grants, spare
        self._changed = threading.Condition()
        self._ready: deque[Worker] = deque()
        self._busy: set[Worker] = set()
        self._waiting = 0
        self._workers: dict[int, Worker] = {}
        self._forking: dict[bytes, tuple[Slot, socket.socket]] = {}
        self._data_limit = 0
        self.last_used = time.monotonic()
        self._supervisor: Supervisor | None = None
        self._poll = select.poll()
        _make_room()
        with ExitStack() as resources:
            self._launch(resources)
            self._resources = resources.pop_all()
        self._thread = threading.Thread(target=self._keep, name="sandbox-template", daemon=True)
        _running.get().add(self)
        self._thread.start()

    def take(self) -> Worker | None:
        """None if the template has ended."""
        with self._changed:
            self.last_used = time.monotonic()
            self._waiting += 1
            try:
                while not self._ready and not self.problem:
                    self._wake()
                    if not self._changed.wait(job.START_SECONDS):
                        self.stop(f"no worker was ready within {job.START_SECONDS} s")
            finally:
                self._waiting -= 1
            if self.problem:
                return None
            worker = self._ready.popleft()
            self._busy.add(worker)
            return worker

    def finish(self, worker: Worker) -> None:
        worker.kill_switch.kill()
        with self._changed:
            self._busy.remove(worker)
            with suppress(OSError):
                self._control.send(messages.encode(b"collect", worker.pid), socket.MSG_NOSIGNAL)
            if self.problem:
                self._changed.notify_all()
                self._wake()

    def retire(self, why: str) -> None:
        """End once the calls that are under way have."""
        with self._changed:
            self.problem = self.problem or why
            self._changed.notify_all()
            self._wake()

    def retire_if_idle(self) -> bool:
        with self._changed:
            if is_idle := self.has_started and not (self._busy or self._waiting):
                self.retire("it was idle")
            return is_idle

    def stop(self, why: str) -> None:
        """End now."""
        with self._changed:
            self.retire(why)
            for worker in self._busy:
                worker.cancel()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def has_lost_sources(self) -> bool:
        """Editors save by replacing a file, which is then no longer the one that was granted."""
        return self._source_inodes != paths.inodes(self._sources)

    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def _wake(self) -> None:
        with suppress(OSError):
            self._bell.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _launch(self, resources: ExitStack) -> None:
        code, grants = self._code, self._grants
        self._sources = [path for path in code.modules.values() if os.path.isfile(path)]
        self._source_inodes = paths.inodes(self._sources)
        libraries = [*runtime.readable(), *job.zone_files(), *code.path]
        readable = paths.reading(libraries, grants.files.hide)
        rules = [*readable, *paths.writing([os.devnull]), *paths.granted(grants.files)]
        self._bell, self._ear = map(resources.enter_context, socket.socketpair())
        shown = [path for path in self._sources if not grants.files.hides(path)]
        self._slots = Slots(rules, shown, self._wake)
        resources.callback(self._slots.close)
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        resources.enter_context(self._control).setblocking(True)
        with theirs, self._slots.template_ruleset() as ruleset:
            process = subprocess.Popen(  # nosec B603  # our own interpreter
                [*job.command("template"), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), ruleset.fileno()],
                env={},
                cwd="/",
                start_new_session=True,
            )
            self._process = resources.enter_context(process)
            self._group = Group(process.pid, self._slots.for_template)
            resources.callback(self._group.kill_switch.close)
            resources.callback(self._group.kill_switch.kill)
            setup = self._setup() | {"ruleset": ruleset.fileno()}
        with suppress(BrokenPipeError), process.stdin as pipe:  # type: ignore[union-attr]
            pipe.write(pickle.dumps(setup))

    def _setup(self) -> dict[str, object]:
        grants, limits = self._grants, self._grants.limits
        has_children = limits.processes > 0
        return job.setup(self._code, grants, self._slots.for_template, _RESOLVER) | {
            "filter": syscalls.template_filter(
                network=bool(grants.network),
                processes=has_children,
                guards_writes=bool(grants.files.guarded),
                landlock_sees_truncate=paths.sees_truncate(),
            ),
            "worker_filter": syscalls.worker_filter(processes=has_children),
            "has_children": has_children,
        }

    def _keep(self) -> None:
        self._poll.register(self._control, select.POLLIN)
        self._poll.register(self._ear, select.POLLIN)
        while self._busy or not self.problem:
            try:
                self._step()
            except (IsolationError, OSError) as error:
                self.retire(str(error))  # calls under way still need their supervisor
            except Exception:
                log.exception("A template's thread failed")
                self.stop("its supervisor failed")
                break
        self._clear_up()

    def _step(self) -> None:
        events = self._poll.poll(IDLE_SECONDS * 1000)
        if not events and time.monotonic() - self.last_used >= IDLE_SECONDS:
            self.retire_if_idle()
        for descriptor, event in events:
            if descriptor == self._control.fileno():
                self._read_message()
            elif descriptor == self._ear.fileno():
                self._ear.recv(4096)
            elif self._supervisor and event & select.POLLIN:
                self._supervisor.answer_next()
                if len(events) == 1:
                    return  # a fork now would take a core from the call that is under way
            else:  # no process is left to ask
                self._poll.unregister(descriptor)
        while self.has_started and not self.problem and self._is_short_of_workers():
            self._fork()

    def _is_short_of_workers(self) -> bool:
        wanted = max(self._spare, min(self._waiting, 8))
        return len(self._ready) + len(self._forking) < wanted and not self._slots.is_backed_up()

    def _read_message(self) -> None:
        message, descriptors, *_ = socket.recv_fds(self._control, 8192, 1, socket.MSG_CMSG_CLOEXEC)
        verb, fields = messages.decode(message)
        if verb == b"ready":
            self._admit(*fields)
        elif verb == b"collected":
            pid, code, cpu, peak = fields
            worker = self._workers.pop(pid)
            worker.exit_code, worker.final_usage = code, (cpu, peak)
            worker.collected.set()
            worker.release()
            self._slots.give_back(worker.slot)
        elif verb == b"confined" and not self._supervisor:
            self._supervisor = Supervisor(descriptors[0], self._grants, self._workers, self._group)
            self._resources.callback(self._supervisor.listener.close)
            self._poll.register(self._supervisor.listener, select.POLLIN)
        elif verb == b"started" and self._supervisor:
            size = read_fields(f"/proc/{self._group.pid}/status")
            self.inherited_memory = size.get("RssAnon", 0)
            self._data_limit = size.get("VmData", 0) + self._grants.limits.memory
            self.has_started = True
        else:
            self._poll.unregister(self._control)
            why = fields[0] if verb == b"failed" else b"its template process ended"
            raise IsolationError(why.decode(errors="replace"))

    def _fork(self) -> None:
        slot = self._slots.take()
        folder = os.fsencode(slot.folder)
        ours, theirs = socket.socketpair()
        self._forking[folder] = slot, ours
        with theirs:
            ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            theirs.setblocking(True)
            order = messages.encode(b"fork", folder)
            socket.send_fds(self._control, [order], [theirs.fileno(), slot.ruleset.fileno()])

    def _admit(self, pid: int, folder: bytes) -> None:
        # The host is about to be able to kill this group, so the template's word is not enough.
        if os.getsid(pid) != self._group.pid or os.getpgid(pid) != pid:
            raise IsolationError("its template named a process that is not its own")
        worker = self._workers[pid] = Worker(pid, *self._forking.pop(folder))
        limits = self._grants.limits
        kernel.limit(pid, resource.RLIMIT_DATA, self._data_limit)
        kernel.limit(pid, resource.RLIMIT_FSIZE, limits.disk)
        kernel.limit(pid, resource.RLIMIT_CPU, math.ceil(limits.cpu) + 1)  # the meter is first
        with self._changed:
            self._ready.append(worker)
            self._changed.notify()

    def _clear_up(self) -> None:
        workers = list(self._workers.values())
        for worker in workers:
            worker.kill_switch.kill()
        self._control.shutdown(socket.SHUT_RDWR)
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)
        for worker in workers:
            worker.release()
        for _, channel in self._forking.values():
            channel.close()
        # The template collects its workers before it exits: a container may have no init to do so.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1 if self.has_started else 0)
        for worker in workers:
            worker.collected.set()
        self._resources.close()
        _running.get().discard(self)


def _make_room() -> None:
    """Templates take at most half of the host's descriptors. Those idle longest make way."""
    running = _running.get()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 // _DESCRIPTORS
    for template in sorted(running.copy(), key=lambda template: template.last_used):
        if len(running) >= most and template.retire_if_idle():
            template.join()
