import os
import shutil

import pytest

SYSTEM = f"/usr/local/bin:{os.defpath}"  # where a confined tool looks


def need(program, path=None):
    """Skips the test if the program is missing. In CI, that is a failure."""
    found = shutil.which(program, path=path)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed.")
    return found
