"""Everything that outlasts a process: the log, waiting requests, budgets and transcripts."""

from sandbox.store.database import Statement
from sandbox.store.records import Entry
from sandbox.store.store import Store, open_store, state_folder
from sandbox.store.writer import Change, Check

__all__ = ["Change", "Check", "Entry", "Statement", "Store", "open_store", "state_folder"]
