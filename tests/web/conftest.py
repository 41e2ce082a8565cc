import pytest

from tests.store.postgres import postgres_url  # noqa: F401
from tests.web.browsing import browser, page  # noqa: F401
from tests.web.shop import Shop


@pytest.fixture
def shop(tmp_path):
    """A store of the test's own, with no server yet."""
    made = Shop(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    made = Shop(tmp_path_factory.mktemp("shop"))
    yield made.serve()
    made.close()


@pytest.fixture
def server(shared_server):
    """One server for most tests, each time with an empty ledger and an empty inbox."""
    shop = shared_server.shop
    for name in ("ledger", "go"):
        (shop.workspace / name).unlink(missing_ok=True)
    for request in shared_server.inbox():
        shared_server.answer(request, "reject")
    shared_server.http.cookies.clear()
    return shared_server
