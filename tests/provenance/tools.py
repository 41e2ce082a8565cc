"""A small office. What its tools do is left in files, where a test can see it."""

import json
from pathlib import Path


def send_email(to: str, body: str, cc: list[str] | None = None) -> str:
    with Path("outbox/sent.jsonl").open("a", encoding="utf-8") as outbox:
        print(json.dumps({"to": to, "cc": cc, "body": body}), file=outbox)
    return "Sent."


def cancel_order(order_id: int | str) -> None:
    Path("outbox/cancelled.txt").write_text(str(order_id), encoding="utf-8")


def add_event(title: str, start: str) -> None:
    Path("outbox/event.txt").write_text(f"{start} {title}", encoding="utf-8")


def find_contact(name: str) -> dict:
    contacts = json.loads(Path("directory/contacts.json").read_bytes())
    if name not in contacts:
        raise LookupError(contacts.get("error", f"No contact is named {name}."))
    return contacts[name]


def list_records() -> list[dict]:
    return json.loads(Path("directory/records.json").read_bytes())


def my_passport() -> str:
    return "Passport X1234567"


def tidy(text: str) -> str:
    return text.strip().lower()


def make_address(user: str, domain: str) -> str:
    return f"{user}@{domain}"


def help_desk(domain: str) -> str:
    return f"support@{domain}"


def read_draft() -> str:
    return Path("drafts/draft.txt").read_text(encoding="utf-8")
