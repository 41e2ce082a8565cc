from typing import Any

import requests

from .settings import settings


class Crm:
    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self.session = requests.Session()
        self.session.headers["Authorization"] = f"Bearer {token}"

    def find_customer(self, email: str) -> Any:
        """Look a customer up by email address."""
        return self._request("GET", "/customers", params={"email": email})

    def add_note(self, customer_id: int, text: str) -> Any:
        """Add a note to a customer's record."""
        return self._request("POST", f"/customers/{customer_id}/notes", json={"text": text})

    def _request(self, method: str, path: str, **options: Any) -> Any:
        response = self.session.request(method, self.url + path, timeout=10, **options)
        response.raise_for_status()
        return response.json()


crm = Crm(settings.crm_url, settings.crm_token)
