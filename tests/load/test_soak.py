import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's wall")
def test_a_short_soak_leaks_nothing_and_mixes_up_no_result():
    script = Path(__file__).parents[2] / "benchmarks/soak.py"
    printed = subprocess.check_output([sys.executable, script, "2000"], text=True)
    assert "every call has its record" in printed
