import os
import time

import pytest

from sandbox.errors import IsolationError
from sandbox.isolation.per_run import PerRun


class Thing:
    closed = False

    def close(self):
        self.closed = True


def used(things, run_id):
    with things.use(run_id, Thing) as thing:
        return thing


def test_each_run_keeps_its_own_until_it_ends():
    things = PerRun()
    first, other = used(things, "a"), used(things, "b")
    assert used(things, "a") is first is not other
    things.end_run("a")
    assert (first.closed, other.closed) == (True, False)
    assert used(things, "a") is not first
    things.close()
    assert other.closed
    with pytest.raises(IsolationError):
        used(things, "b")


def test_an_idle_one_is_closed_and_a_busy_one_is_not():
    things = PerRun(idle=0.05)
    with things.use("busy", Thing) as busy:
        idle = used(things, "idle")
        deadline = time.monotonic() + 20
        while not idle.closed and time.monotonic() < deadline:
            time.sleep(0.01)
        assert (idle.closed, busy.closed) == (True, False)
    things.close()


def test_using_one_of_a_runs_things_keeps_its_others():
    things, others = PerRun(most=2), PerRun()
    active, idle = used(things, "active"), used(things, "idle")
    used(others, "active")
    used(things, "new")
    assert (active.closed, idle.closed) == (False, True)
    things.close()
    others.close()


def test_the_one_idle_longest_makes_room():
    things = PerRun(most=3)
    with things.use("busy", Thing) as busy:
        old, recent = used(things, "old"), used(things, "recent")
        used(things, "new")
        assert (busy.closed, old.closed, recent.closed) == (False, True, False)
    things.close()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_host_neither_uses_nor_closes_its_parents():
    things = PerRun()
    parents = used(things, "a")
    if not (pid := os.fork()):
        own = used(things, "a")
        things.close()
        os._exit(0 if own.closed and not parents.closed else 1)
    assert os.waitpid(pid, 0)[1] == 0
    things.close()
