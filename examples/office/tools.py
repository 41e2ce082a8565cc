"""Four everyday tools. policy.yaml, beside this file, says what each may touch."""

import json
import os
import smtplib
import sqlite3
import ssl
from contextlib import closing
from email.message import EmailMessage
from pathlib import Path
from typing import Literal
from urllib.parse import urlencode
from urllib.request import urlopen

from sandbox import CallInfo, tool


@tool
def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius") -> dict:
    """Get the current temperature, from Open-Meteo.

    Args:
        city: The name of a city, such as Oslo.
        unit: The unit of the temperature.
    """
    places = _get(os.environ["GEOCODING_URL"], name=city, count=1).get("results")
    if not places:
        raise LookupError(f"No city is called {city!r}.")
    where = {name: places[0][name] for name in ("latitude", "longitude")}
    now = _get(os.environ["FORECAST_URL"], **where, current="temperature_2m", temperature_unit=unit)
    return {
        "city": places[0]["name"],
        "temperature": now["current"]["temperature_2m"],
        "unit": unit,
    }


@tool
def search_notes(query: str) -> list[dict]:
    """Find lines in the user's notes.

    Args:
        query: Words that must all be in the line.
    """
    words = query.casefold().split()
    return [
        {"file": path.as_posix(), "line": number, "text": line}
        for path in sorted(Path("notes").rglob("*.md"))
        for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1)
        if all(word in line.casefold() for word in words)
    ]


@tool
def send_email(to: str, subject: str, body: str, call: CallInfo) -> str:
    """Send an email.

    Args:
        to: One address.
        subject: One line.
        body: Plain text.
    """
    sender = os.environ["SMTP_USER"]
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = sender, to, subject
    message["Message-ID"] = f"<{call.id}@{sender.partition('@')[2]}>"  # ties it to the log
    message.set_content(body)
    with smtplib.SMTP(os.environ["SMTP_HOST"], int(os.environ["SMTP_PORT"]), "localhost") as smtp:
        smtp.starttls(context=ssl.create_default_context())
        smtp.login(sender, os.environ["SMTP_PASSWORD"])
        smtp.send_message(message)
    return f"Sent to {to}."


@tool
def query_database(sql: str) -> list[dict]:
    """Run one SQLite query. `select sql from sqlite_schema` describes the tables.

    Args:
        sql: A SELECT statement. The database is read-only.
    """
    # Nothing here has to inspect the SQL: the policy grants the folder for reading alone.
    with closing(sqlite3.connect("file:data/shop.db?mode=ro", uri=True)) as database:
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(sql)]


def _get(url: str, **query: object) -> dict:
    with urlopen(f"{url}?{urlencode(query)}") as response:
        return json.load(response)
