import json
from datetime import date, timedelta
from pathlib import Path

from langchain_core.tools import tool

HELP = json.loads(Path(__file__).with_name("help.json").read_text(encoding="utf-8"))


@tool
def search_help(query: str) -> str:
    """Search the help articles."""
    found = [text for text in HELP["articles"].values() if query.lower() in text.lower()]
    return "\n".join(found) or "Nothing found."


class ReturnDeadline:
    """Give the last day on which an order can be returned."""

    def __init__(self, days: int) -> None:
        self.days = days

    def __call__(self, delivered: date) -> date:
        return delivered + timedelta(self.days)


return_deadline = ReturnDeadline(HELP["return_days"])
