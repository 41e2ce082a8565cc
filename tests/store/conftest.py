from tests.gate.bank import bank  # noqa: F401
from tests.store.postgres import location, postgres_url  # noqa: F401
