"""Everything that outlasts a process: the log, waiting requests, budgets and transcripts."""

from sandbox.store.store import Store, Writer, open_store, state_folder

__all__ = ["Store", "Writer", "open_store", "state_folder"]
