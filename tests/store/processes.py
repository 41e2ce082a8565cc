"""Scenes with several processes. Each runs as `python -m tests.store.processes SCENE FOLDER`.

They fork from a fresh interpreter, since starting hundreds of interpreters would take minutes.
Every effect is a line in the file `workspace/effects`.
"""

import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback

import pytest

from sandbox import CallInfo, Executor, audit, tool
from sandbox.store import open_store, postgres, pruning, schema, signer, sqlite
from sandbox.store.database import Transaction
from sandbox.store.tokens import Role, Tokens

POLICY = """
workdir: workspace
budget: {calls: 1000000}
tools:
  act:
    default: allow
    runs_in: host
    after_untrusted: allow
    rules: [{ask: args.name.startsWith("big")}]
  confined:
    use: act
    default: allow
    files: {write: [.]}
    after_untrusted: allow
    rules: [{ask: args.name.startsWith("big")}]
  spend:
    use: act
    default: allow
    runs_in: host
    after_untrusted: allow
    budget: {calls: 25, window: 1h}
"""

OLD = 10**18  # nanoseconds since 1970

postgres.LEASE = 2  # so that a dead process is soon known to be dead
processes = multiprocessing.get_context("fork")


def open_executor(**options):
    effects = os.path.abspath("workspace/effects")

    @tool
    def act(name: str, call: CallInfo, seconds: float = 0) -> str:
        """Leave a line."""
        with open(effects, "a") as file:
            file.write(f"{name} {call.id}\n")
        time.sleep(seconds)
        return name

    return Executor("policy.yaml", [act], **options)


def spawn(work, *arguments):
    process = processes.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def together(work, count=8):
    """Each process calls `work(ready)`, which calls `ready()` where the race is to begin."""
    barrier, results = processes.Barrier(count, timeout=100), processes.Queue()
    racers = [spawn(lambda: results.put(work(barrier.wait))) for _ in range(count)]
    found = [results.get(timeout=100) for _ in racers]
    for racer in racers:
        racer.join()
    return found


def race_on_approvals():
    with open_executor() as executor:
        run = executor.start()
        names = ["confined"] + ["act"] * 9
        waiting = [run.call(name, {"name": f"big{n}"}).id for n, name in enumerate(names)]
        for call_id in waiting:
            executor.approvals.approve(call_id)

    def work(ready):
        with open_executor() as executor:
            resumed = executor.resume(run.id)
            return [(ready(), resumed.proceed(call_id).content)[1] for call_id in waiting]

    return together(work)


def race_to_create_and_spend():
    signer.INTERVAL, sqlite.WAL_SIZE = 0.003, 500_000  # they also race to sign, and to fold the log

    def work(ready):
        ready()
        with open_executor() as executor:
            ready()
            return [executor.start().call("spend", {"name": "x"}).status for _ in range(10)]

    return together(work)


def fork_with_an_open_executor():
    with open_executor() as executor:
        run = executor.start()
        run.call("confined", {"name": "before"})

        def work(ready):
            ready()
            results = [
                run.call(name, {"name": "child"}).status for name in ["confined", *["act"] * 20]
            ]
            executor.close()
            return results

        found = together(work, 4)
        return [*found, [run.call(name, {"name": "after"}).status for name in ("act", "confined")]]


def outlive_the_parent():
    """As a daemon does. The child's records must not go to a log that the parent has removed."""
    executor = open_executor()
    run = executor.start()
    forked, closed = processes.Event(), processes.Event()

    def child():
        run.call("act", {"name": "before"})
        forked.set()
        closed.wait(100)
        run.call("act", {"name": "after"})

    process = spawn(child)
    forked.wait(100)
    executor.close()
    closed.set()
    process.join()


def linger():
    """A call runs until its process is killed. The process forks meanwhile, and the child stays."""
    signer.INTERVAL = 60
    run = open_executor().start()
    arguments = ("act", {"name": run.id, "seconds": 60})
    threading.Thread(target=run.call, args=arguments, kwargs={"key": "k"}).start()
    while not os.path.getsize("workspace/effects"):
        time.sleep(0.01)
    if os.fork() == 0:
        print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)
    time.sleep(60)


def kills(*upkeep):
    """Each victim takes up the same run a little before the last effect, and is killed.

    With `upkeep`, it does one of those jobs beside its calls, and is killed within the job.
    """
    signer.INTERVAL = 0.003  # so that kills also land in the signing
    postgres.LEASE = 0.05
    with open_executor() as executor:
        run_id = executor.start().id
    position = processes.Value("i", 0, lock=False)

    def victim(working):
        if random.random() < 0.1:  # some die while they start up
            os.write(working, b".")
        executor = open_executor(approver=lambda _: True)
        run, jobs = executor.resume(run_id), random.sample(upkeep, bool(upkeep))
        for number in itertools.count(max(0, position.value - 2)):
            tool_name = "confined" if number % 400 == 50 else "act"
            arguments = {"name": f"{'big' * (number % 3 == 0)}{number}", "seconds": 0.0005}
            run.call(tool_name, arguments, key=str(number))
            if number > position.value:
                position.value = number
                os.write(working, b".")
                if jobs:
                    threading.Thread(target=keep_up, args=[jobs.pop(), executor]).start()

    chance = random.Random(0)
    for _ in range(200):
        reading, writing = os.pipe()
        process = spawn(victim, writing)
        os.close(writing)
        assert os.read(reading, 1)
        process.join(60 if upkeep else chance.uniform(0, 0.012))
        process.kill()
        process.join()
        os.close(reading)
        assert process.exitcode == -9
    return position.value


def keep_up(job, executor):
    """Kills its process before or after a random one of the job's first steps."""
    real, steps, fatal = Transaction.all, itertools.count(), random.randrange(100)
    own = threading.current_thread()

    def step():
        if threading.current_thread() is own and next(steps) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    Transaction.all = lambda self, statements: (step(), real(self, statements), step())[1]
    try:
        while True:
            job(executor)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def kills_during_upkeep():
    with open_executor() as executor, pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: OLD)
        for number in range(10):
            executor.start("Old.")
            Tokens(executor.store).create(f"kept{number}", Role.CALLER)
    pruning.PAGE = 3

    def erase(executor):
        executor.start("Erase me.", {"user": "ann"}).transcript.append(["Erase me."])
        audit.erase(executor.store, context={"user": "ann"})

    def prune(executor):
        pruning.prune(executor.store, "test", OLD // 1000 + 1)

    return kills(erase, prune, lambda executor: audit.rotate_key(executor.store))


def kills_during_migration():
    """A victim is killed after each statement. Then eight race to migrate, and to call."""
    steps = schema.MIGRATIONS[-1]

    def victim(at):
        schema.MIGRATIONS[-1] = (*steps[:at], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        open_store()

    for at in range(len(steps) + 1):
        (process := spawn(victim, at)).join()
        assert process.exitcode == -9

    def work(ready):
        ready()
        with open_executor() as executor:
            return [executor.start().call("spend", {"name": "x"}).status for _ in range(5)]

    return together(work)


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    print(json.dumps(globals()[sys.argv[1]]()))
