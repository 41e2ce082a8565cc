import sys

import pytest

from tests.confinement.conftest import are_gone, command, python

__all__ = ["are_gone", "command", "python"]

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(params=["kernel", "process"])
def isolation(request):
    return request.param
