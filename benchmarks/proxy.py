"""Times a tool that makes one HTTPS request, against the same function in the host.

python -m benchmarks.proxy
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sandbox import Executor

SERVICE = """
import sys
from pathlib import Path
from tests.proxy.services import Service
from tests.tls import server_context

service = Service(server_context("localhost", Path(sys.argv[1])))
service.answer = lambda request: request.reply(b"x" * int(request.path[1:]))
print(service.port, flush=True)
sys.stdin.read()
print(service.connections)
"""
TOOL = '''
import os
import requests

web = requests.Session()
web.headers["Authorization"] = "Bearer " + os.environ["API_KEY"]

def fetch(url: str) -> int:
    """Fetch a page."""
    return len(web.get(url).content)
'''
POLICY = """
version: 1
import: [fetching.py]
credentials: {API_KEY: localhost}
tools:
  fetch: {default: allow, after_untrusted: allow, secrets: [API_KEY], network: ["localhost:PORT"]}
"""


def main(folder):
    command = [sys.executable, "-c", SERVICE, folder / "ca.pem"]
    service = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    port = service.stdout.readline().strip()
    os.environ |= {"API_KEY": os.urandom(16).hex(), "REQUESTS_CA_BUNDLE": str(folder / "ca.pem")}
    (folder / "fetching.py").write_text(TOOL)
    (folder / "policy.yaml").write_text(POLICY.replace("PORT", port))
    exec(TOOL, in_host := {})
    with Executor(folder / "policy.yaml", store=folder / "state/store.db") as executor:
        run = executor.start()
        ways = (in_host["fetch"], lambda url: run.call("fetch", {"url": url}).value)
        for size, turns in ((100, 200), (500_000, 50), (50_000_000, 4)):
            times = [[], []]
            for _ in range(turns):
                for way, taken in zip(ways, times, strict=True):
                    time.sleep(0.01)  # an agent's pace
                    started = time.perf_counter()
                    assert way(f"https://localhost:{port}/{size}") == size
                    taken.append(time.perf_counter() - started)
            host, confined = (1000 * statistics.median(taken) for taken in times)
            print(f"{size} bytes: {confined / host:.1f}x ({host:.1f} ms, {confined:.1f} ms)")
    print("Handshakes with the service, the host's own included:", service.communicate("")[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
