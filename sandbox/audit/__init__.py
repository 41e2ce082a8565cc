"""Reading, verifying and exporting the log."""

from sandbox.audit.log import AuditLog
from sandbox.audit.stats import Stats
from sandbox.audit.verify import Report, Verification
from sandbox.audit.views import CallView, Note, Page, RunView
from sandbox.store.search import Query

__all__ = [
    "AuditLog",
    "CallView",
    "Note",
    "Page",
    "Query",
    "Report",
    "RunView",
    "Stats",
    "Verification",
]
