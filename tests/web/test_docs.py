import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import need

PAGE = (Path(__file__).parents[2] / "docs" / "http-api.md").read_text("utf-8")
FIRST_CALL, TOKENS = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
[REPLY] = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)


def bash(shop, script):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "SANDBOX_STORE": shop.store, "no_proxy": "127.0.0.1"}
    return subprocess.check_output([need("bash"), "-ec", script], env=env, text=True, timeout=120)


def test_the_first_call_gives_the_reply_that_is_shown(shop):
    need("curl")
    # The server is the test's, on a free port, and the run's id is filled in as a reader would.
    script = re.sub(r"(?m)^sandbox serve .*", "", FIRST_CALL)
    script = script.replace("http://127.0.0.1:8700", shop.serve().url)
    script = re.sub(r"(?m)^(api runs '.*')  #.*", r"""run=$(\1 | cut -d'"' -f4)""", script)
    reply = bash(shop, script.replace("RUN", "$run"))
    assert json.loads(re.sub(r"call_[0-9a-f]+", "call_…", reply)) == json.loads(REPLY)


@pytest.mark.slow
def test_the_token_commands(shop):
    said = bash(shop, TOKENS)
    assert re.search(r'on-call +approver in finance .*"north"', said)
    assert re.search(r"Revoked token_\w+: on-call", said)
