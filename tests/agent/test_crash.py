"""A run that is killed at any point carries on, and repeats nothing."""

import os
import subprocess
import sys

import pytest

from tests.agent.server import answers, call, calls, say

# Forks one child for each point, which dies just before or after that write to the store.
KILLER = """
import itertools, os, signal, sys
from openai import OpenAI
from sandbox import Agent, Executor

def work(point):
    points, host = itertools.count(), os.getpid()

    def perhaps_die():
        if next(points) == point:
            os.kill(host, signal.SIGKILL)

    def fatal_commit(*arguments, **options):
        perhaps_die()
        written = commit(*arguments, **options)
        perhaps_die()
        return written

    with Executor("policy.yaml", approver=lambda request: True) as executor:
        agent = Agent(executor, OpenAI(), "m")
        run = agent.start(str(point))
        print(run.id, flush=True)
        commit, executor.store.commit = executor.store.commit, fatal_commit
        agent.resume(run)
        executor.store.commit = commit

OpenAI().chat.completions
for point in range(200):
    if not (child := os.fork()):
        work(point)
        os._exit(0)
    if not os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
        sys.exit(os.waitstatus_to_exitcode(status))
sys.exit("no run ended")
"""


@pytest.mark.slow
def test_kill_9_around_every_write(serve, policy, effects, tmp_path):
    from sandbox import Agent, Executor

    def script(request):
        point, done = request["messages"][0]["content"], len(answers(request))
        if done == 0:
            return calls(call("note", text=f"{point}a"), call("send", text=f"{point}b"))
        return calls(call("note", text=f"{point}c")) if done == 2 else say("Done.")

    model = serve(forever=script)
    options = {"cwd": tmp_path, "env": os.environ | model.env, "text": True, "timeout": 200}
    run_ids = subprocess.check_output([sys.executable, "-c", KILLER], **options).split()
    assert len(run_ids) > 20

    unknown = 0
    with Executor(policy, approver=lambda request: True) as executor:
        agent = Agent(executor, model.client(), "m")
        for point, run_id in enumerate(run_ids):
            reply = agent.resume(run_id)
            assert reply.text == "Done."
            wanted = [f"{point}a", f"sent {point}b", f"{point}c"]
            for effect, told in zip(wanted, answers({"messages": reply.messages}), strict=True):
                if "may or may not" in told:
                    unknown += 1
                    assert effects().count(effect) <= 1
                else:
                    assert (effects().count(effect), told.endswith(effect)) == (1, True)
    assert unknown == 6  # each of the three calls, just before and just after its tool ran
