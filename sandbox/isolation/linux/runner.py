"""Runs a tool's calls behind the kernel's wall, in workers that are forked ahead of time."""

import logging
import math
import os
import resource
import select
import socket
import subprocess  # nosec B404
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from sandbox.errors import IsolationError
from sandbox.forks import PerProcess
from sandbox.grants import Grants
from sandbox.isolation import job
from sandbox.isolation.backend import Code, Ending, Runner
from sandbox.isolation.child import kernel, messages
from sandbox.isolation.linux.procfs import read_fields
from sandbox.isolation.linux.slots import Slot
from sandbox.isolation.linux.supervisor import Supervisor
from sandbox.isolation.linux.template import Template
from sandbox.isolation.linux.worker import Worker, send
from sandbox.models import Call, Json
from sandbox.scope import Scope

SPARE_WORKERS, MOST_SPARE = 2, 8  # a pool keeps more once a burst of calls has needed them
IDLE_SECONDS = 300
_PROGRAM_SLACK = 16  # Java and Go reserve far more memory than they use, so the meter comes first
_ATTEMPTS = 5  # to find a live worker. Nothing has been sent yet, so nothing can run twice.
_BURST_SECONDS = 0.005  # calls that are closer than this belong to one burst
_QUIET_SECONDS = 0.001  # with no call for this long, forking is in nobody's way
_TEMPLATE_DESCRIPTORS, _WORKER_DESCRIPTORS = 10, 5  # that the host holds for each

log = logging.getLogger(__name__)

_running: PerProcess[set[Pool]] = PerProcess(set)


class KernelRunner(Runner):
    lasting = False  # whether its workers stay for more than one call

    def __init__(self, code: Code, grants: Grants) -> None:
        self._code, self._grants = code, grants
        self._closed = False
        # All pools but the last are ending.
        self._pools = PerProcess(lambda: (threading.Lock(), list[Pool]()))

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        request = messages.request(call, context)
        pool, worker = self._take()
        worker.run_id, worker.secrets = call.run_id, scope.secrets
        ending, must_wait = Ending(), True
        try:
            with scope.on_cancel(worker.cancel):
                ending = worker.exchange(request)
            must_wait = worker.must_be_awaited(ending)
        finally:
            pool.finish(worker)
            if must_wait:
                worker.await_end(ending)
        if ending.reply and ending.reply.refused and pool.template.has_lost_sources():
            pool.retire("its source files changed")
        return ending

    def close(self) -> None:
        self._closed = True
        lock, pools = self._pools.get()
        with lock:
            for pool in pools:
                pool.stop("the executor was closed")
            while pools:
                pools.pop().join()

    def _take(self) -> tuple[Pool, Worker]:
        for _ in range(_ATTEMPTS):
            try:
                pool = self._current()
            except OSError as error:
                raise IsolationError(str(error)) from None
            if worker := pool.take():
                if not worker.has_died():
                    return pool, worker
                pool.finish(worker)
            elif not pool.has_started:
                break
        raise IsolationError(pool.problem or "its workers keep dying")

    def _current(self) -> Pool:
        lock, pools = self._pools.get()
        with lock:
            if self._closed:
                raise IsolationError("the executor was closed")
            for pool in pools[-1:]:
                if not pool.problem and pool.template.snapshot.is_current():
                    return pool
                pool.retire("its granted paths changed")
            pools[:] = [old for old in pools if old in _running.get()]
            pools.append(Pool(self._code, self._grants, self.lasting))
            return pools[-1]


class Pool:
    """One template's workers. Callers `take` and `finish` them; its own thread does the rest."""

    def __init__(self, code: Code, grants: Grants, lasting: bool) -> None:
        self.has_started = False
        self.problem: str | None = None  # why it hands out no more workers
        self.last_used = time.monotonic()
        self.spare = 0 if lasting else SPARE_WORKERS
        self._burst = 0
        self._grants, self._lasting = grants, lasting
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._ready: deque[Worker] = deque()
        self._busy: set[Worker] = set()
        self._waiting = 0
        self._workers: dict[int, Worker] = {}
        self._forking: dict[bytes, tuple[Slot, socket.socket]] = {}
        self._inherited_memory = self._data_limit = 0
        self._supervisor: Supervisor | None = None
        self._poll = select.poll()
        _make_room()
        with ExitStack() as resources:
            self._waker, self._woken = map(resources.enter_context, socket.socketpair())
            self.template = Template(code, grants, resources, self._wake)
            self._resources = resources.pop_all()
        self._control, self._slots = self.template.control, self.template.slots
        self._thread = threading.Thread(target=self._serve, name="sandbox-template", daemon=True)
        _running.get().add(self)
        self._thread.start()

    def take(self) -> Worker | None:
        """None if the template has ended."""
        with self._lock:
            now = time.monotonic()
            self._burst = self._burst + 1 if now - self.last_used < _BURST_SECONDS else 1
            self.last_used = now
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
        worker.kill()
        with self._lock:
            self._busy.remove(worker)
            send(self._control, worker.collect_order)
            if self.problem:
                self._changed.notify_all()
                self._wake()

    def retire(self, why: str) -> None:
        """End once the calls that are under way have."""
        with self._lock:
            self.problem = self.problem or why
            self._changed.notify_all()
            self._wake()

    def retire_if_idle(self) -> bool:
        with self._lock:
            if is_idle := self.has_started and not (self._busy or self._waiting):
                self.retire("it was idle")
            return is_idle

    def stop(self, why: str) -> None:
        """End now."""
        with self._lock:
            self.retire(why)
            for worker in self._busy:
                worker.cancel()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _wake(self) -> None:
        with suppress(OSError):
            self._waker.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _serve(self) -> None:
        self._poll.register(self._control, select.POLLIN)
        self._poll.register(self._woken, select.POLLIN)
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
        is_short = self._is_short_of_workers()
        events = self._poll.poll((_QUIET_SECONDS if is_short else IDLE_SECONDS) * 1000)
        if not events and time.monotonic() - self.last_used >= IDLE_SECONDS:
            self.retire_if_idle()
        for descriptor, event in events:
            if descriptor == self._control.fileno():
                self._read_message()
            elif descriptor == self._woken.fileno():
                self._woken.recv(4096)
            elif self._supervisor and event == select.POLLIN:
                self._supervisor.answer_next()
                if len(events) == 1:
                    return  # a fork now would take a core from the call that is under way
            else:  # no process is left to ask
                self._poll.unregister(descriptor)
        if self._ready and time.monotonic() - self.last_used < _QUIET_SECONDS:
            return  # the same, for the rest of a batch
        if 0 < self.spare < min(self._burst, MOST_SPARE) and _has_room():
            self.spare = min(self._burst, MOST_SPARE)
        while self._is_short_of_workers():
            self._fork()

    def _is_short_of_workers(self) -> bool:
        if not self.has_started or self.problem or self._slots.is_backed_up():
            return False
        wanted = max(self.spare, min(self._waiting, MOST_SPARE))
        return len(self._ready) + len(self._forking) < wanted

    def _read_message(self) -> None:
        message, descriptors, *_ = socket.recv_fds(self._control, 8192, 2, socket.MSG_CMSG_CLOEXEC)
        verb, numbers, text = messages.decode(message)
        if verb == b"ready":
            self._admit(numbers[0], text)
        elif verb == b"collected":
            pid, code, cpu, peak = numbers
            worker = self._workers.pop(pid)
            worker.exit_code, worker.final_usage = code, (cpu, peak)
            worker.collected.set()
            worker.release()
            self._slots.give_back(worker.slot)
        elif verb == b"confined" and not self._supervisor:
            own, view = self.template.group, self.template.view
            listener, *relay = descriptors
            self._supervisor = Supervisor(listener, self._grants, self._workers, own, view, *relay)
            self._resources.callback(self._supervisor.close)
            self._poll.register(self._supervisor.questions, select.POLLIN)
        elif verb == b"started" and self._supervisor:
            size = read_fields(f"/proc/{self._supervisor.template_pid}/status")
            self._inherited_memory = size.get("RssAnon", 0)
            slack = _PROGRAM_SLACK if self._grants.limits.processes else 1
            self._data_limit = size.get("VmData", 0) + self._grants.limits.memory * slack
            self.has_started = True
        else:
            self._poll.unregister(self._control)
            why = text if verb == b"failed" else b"its template process ended"
            raise IsolationError(why.decode(errors="replace"))

    def _fork(self) -> None:
        slot = self._slots.take()
        folder = os.fsencode(slot.folder)
        ours, theirs = socket.socketpair()
        self._forking[folder] = slot, ours
        with theirs:
            ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            theirs.setblocking(True)
            order = messages.encode(b"fork", text=folder)
            socket.send_fds(self._control, [order], [theirs.fileno(), slot.ruleset.fileno()])

    def _admit(self, pid: int, folder: bytes) -> None:
        # The host is about to be able to kill this group, so the template's word is not enough.
        if os.getsid(pid) != self.template.group.pid or os.getpgid(pid) != pid:
            raise IsolationError("its template named a process that is not its own")
        slot, channel = self._forking.pop(folder)
        worker = Worker(pid, slot, channel, self._grants, self._inherited_memory)
        self._workers[pid] = worker
        limits = self._grants.limits
        kernel.limit(pid, resource.RLIMIT_DATA, self._data_limit)
        kernel.limit(pid, resource.RLIMIT_FSIZE, limits.disk)
        if not self._lasting:  # this backs up the meter, but could never be raised for a next call
            kernel.limit(pid, resource.RLIMIT_CPU, math.ceil(limits.cpu) + 1)
        with self._lock:
            self._ready.append(worker)
            self._changed.notify()

    def _clear_up(self) -> None:
        workers = list(self._workers.values())
        for worker in workers:
            worker.kill()
        self._control.shutdown(socket.SHUT_RDWR)
        with self._lock:
            self._changed.wait_for(lambda: not self._busy)
        for worker in workers:
            worker.release()
        for _, channel in self._forking.values():
            channel.close()
        # The template collects its workers before it exits: a container may have no init to do so.
        with suppress(subprocess.TimeoutExpired):
            self.template.process.wait(1 if self.has_started else 0)
        for worker in workers:
            worker.collected.set()
        self._resources.close()
        _running.get().discard(self)


def _has_room() -> bool:
    """Idle pools take at most half of the host's descriptors."""
    held = (
        _TEMPLATE_DESCRIPTORS + pool.spare * _WORKER_DESCRIPTORS for pool in _running.get().copy()
    )
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
    return sum(held) + _TEMPLATE_DESCRIPTORS + SPARE_WORKERS * _WORKER_DESCRIPTORS <= most


def _make_room() -> None:
    """Those idle longest make way."""
    for pool in sorted(_running.get().copy(), key=lambda pool: pool.last_used):
        if _has_room():
            return
        if pool.retire_if_idle():
            pool.join()
