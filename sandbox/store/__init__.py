"""Everything that outlasts a process: the log, waiting requests, budgets and transcripts."""

from sandbox.store.database import Statement
from sandbox.store.records import Entry
from sandbox.store.store import Change, Check, Store, open_store, state_folder

__all__ = ["Change", "Check", "Entry", "Statement", "Store", "open_store", "state_folder"]
