"""Reading, verifying and exporting the log."""

from sandbox.audit.log import AuditLog
from sandbox.audit.stats import Stats
from sandbox.audit.upkeep import erase, prune, rotate_key
from sandbox.audit.verify import Report, Verification
from sandbox.audit.views import AnswerView, CallView, Note, Page, RunView
from sandbox.store.fulltext import matches
from sandbox.store.search import Query

__all__ = [
    "AnswerView",
    "AuditLog",
    "CallView",
    "Note",
    "Page",
    "Query",
    "Report",
    "RunView",
    "Stats",
    "Verification",
    "erase",
    "matches",
    "prune",
    "rotate_key",
]
