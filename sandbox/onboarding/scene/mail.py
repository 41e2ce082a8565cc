from pathlib import Path
from uuid import uuid4


def send_email(to: str, body: str) -> str:
    """Send an email. The demo's only gets as far as a folder."""
    Path("outbox", f"{uuid4()}.txt").write_text(f"To: {to}\n\n{body}\n", encoding="utf-8")
    return f"Sent to {to}."
