"""The log's records of what a person does with a run's private copy."""

from sandbox.models import JsonObject
from sandbox.store import Change, Entry, Store


def record(store: Store, run_id: str, body: JsonObject) -> None:
    """It is on disk before the owner's files are touched."""
    store.commit(Change([Entry("changes", run_id, body)], durable=True))
