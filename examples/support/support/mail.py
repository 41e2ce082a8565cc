from typing import Literal

import httpx
from jinja2 import Environment, PackageLoader

from .settings import settings

templates = Environment(loader=PackageLoader("support"), autoescape=True)
client = httpx.Client(base_url=settings.mail_url, auth=("api", settings.mail_api_key))


def send_email(to: str, template: Literal["refund", "password_reset"], name: str) -> str:
    """Send a customer one of the standard messages."""
    html = templates.get_template(f"{template}.html").render(name=name)
    client.post("/messages", data={"to": to, "html": html}).raise_for_status()
    return "Sent."
