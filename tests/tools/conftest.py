import os
import sys
import textwrap

import pytest


@pytest.fixture
def project(tmp_path):
    """Writes files beside the policy, and forgets the modules among them afterwards."""
    before = dict(os.environ)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))

    yield write
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") or vars(module).get("__path__")).count(str(tmp_path)):
            del sys.modules[name]
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
