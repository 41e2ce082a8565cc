import sys

from tests.confinement.conftest import are_gone, command, python

__all__ = ["are_gone", "command", "python"]

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]
