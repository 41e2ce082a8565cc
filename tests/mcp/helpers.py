import time

from sandbox.store import calls


def records(executor, result):
    """The bodies of a call's records: its decision first, its outcome last."""
    return [record.body for record in calls.history(executor.store.database.read, result.id)]


def names(executor):
    return [schema["function"]["name"] for schema in executor.schemas()]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
