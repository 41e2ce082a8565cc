"""The wall: Landlock, seccomp, resource limits and a supervisor. Imported on Linux alone."""

import os

# A Python that was built against old system headers, as portable ones are, may lack this.
# It is set on `os` itself because landlockpy reads it there.
vars(os).setdefault("O_PATH", 0o10000000)
