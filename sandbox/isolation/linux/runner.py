"""Runs a tool's calls behind the kernel's wall."""

import threading
from collections.abc import Mapping
from dataclasses import replace

from sandbox.errors import IsolationError
from sandbox.forks import PerProcess
from sandbox.grants import Grants
from sandbox.isolation import job
from sandbox.isolation.backend import Code, Ending, Runner
from sandbox.isolation.child import messages
from sandbox.isolation.linux.template import Template
from sandbox.isolation.linux.worker import Worker
from sandbox.models import Call, Json
from sandbox.scope import Scope

_ATTEMPTS = 5  # to find a live worker. Nothing has been sent yet, so nothing can run twice.
_COLLECT_SECONDS = 10


class KernelRunner(Runner):
    def __init__(self, code: Code, grants: Grants) -> None:
        self._code = code
        self._grants = grants
        self._closed = False
        self._lock = PerProcess(threading.Lock)
        self._templates: PerProcess[list[Template]] = PerProcess(
            list
        )  # all but the last are ending

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        request = messages.request(call, context)
        try:
            template, worker = self._take()
        except OSError as error:
            raise IsolationError(str(error)) from None
        ending, must_wait = Ending(), True
        try:
            with scope.on_cancel(worker.cancel):
                ending = worker.exchange(request, self._grants, template.inherited_memory)
            must_wait = self._must_wait(worker, ending)
        finally:
            template.finish(worker)
            if must_wait:
                self._await_end(worker, ending)
        if ending.reply and ending.reply.refused and template.has_lost_sources():
            template.retire("its source files changed")
        return ending

    def close(self) -> None:
        self._closed = True
        with self._lock.get():
            for template in self._templates.get():
                template.stop("the executor was closed")
            for template in self._templates.get():
                template.join()

    def _take(self) -> tuple[Template, Worker]:
        for _ in range(_ATTEMPTS):
            template = self._current()
            worker = template.take()
            if worker and not worker.has_died():
                return template, worker
            if worker:
                template.finish(worker)
            elif not template.has_started:
                break
        raise IsolationError(template.problem or "its workers keep dying")

    def _current(self) -> Template:
        with self._lock.get():
            if self._closed:
                raise IsolationError("the executor was closed")
            templates = self._templates.get()
            for template in templates[-1:]:
                if not template.problem and template.snapshot.is_current():
                    return template
                template.retire("its granted paths changed")
            templates[:] = [old for old in templates if not old.has_ended()]
            templates.append(Template(self._code, self._grants))
            return templates[-1]

    def _must_wait(self, worker: Worker, ending: Ending) -> bool:
        """A killed worker runs nothing more, but the kernel takes a while to clear it away."""
        if ending.reply is None:
            return True
        # Only then is it known what its children used, which is little if the call was brief.
        was_brief = ending.usage.seconds < job.SAMPLE_SECONDS
        return worker.most_children > 0 and not (was_brief and worker.is_alone())

    def _await_end(self, worker: Worker, ending: Ending) -> None:
        worker.collected.wait(_COLLECT_SECONDS)
        cpu, peak = worker.final_usage
        usage = ending.usage
        ending.usage = replace(
            usage,
            cpu_seconds=max(cpu, usage.cpu_seconds or 0),
            peak_memory=max(peak, usage.peak_memory or 0),
        )
        if ending.reply is not None or ending.limit or ending.problem:
            return
        if worker.cancelled:
            ending.problem = job.CANCELLED
        elif cpu > self._grants.limits.cpu:
            ending.limit = "cpu"
        else:
            ending.problem = job.crashed(worker.exit_code)
