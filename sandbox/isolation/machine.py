"""Whether this machine has what the wall is made of."""

import errno
import os
import platform
import signal
import sys
import threading
from contextlib import suppress
from functools import cache

WAY_OUT = (
    "To run tools without confining them, set `isolation: process` in the policy or pass "
    "`--isolation process`. `sandbox doctor` shows what each mode enforces here."
)
_WAIT = "import time; time.sleep(60)"


@cache
def obstacle() -> str | None:
    """Why tools cannot be confined here, if they cannot."""
    if sys.platform != "linux":
        return f"Confining tools needs Linux, and this is {platform.system()}."
    if platform.machine() not in ("x86_64", "aarch64") or sys.maxsize < 2**32:
        return "Confining tools needs a 64-bit Python on x86-64 or aarch64."
    if not landlock_version():
        return (
            "This kernel has no Landlock. It needs Linux 5.13 or later with `landlock` in its "
            "`lsm=` list, and a container must allow the landlock_* system calls."
        )
    return _listener_obstacle() or _tracing_obstacle()


def landlock_version() -> int:
    import landlockpy

    try:
        return landlockpy.abi_version()
    except OSError:  # an old container profile answers EPERM
        return 0


def _listener_obstacle() -> str | None:
    """Sets up a seccomp listener in a thread, with which the filter ends."""
    import seccompy

    errors: list[OSError] = []

    def listen() -> None:
        try:
            if listener := seccompy.Filter(flags=seccompy.FilterFlag.NEW_LISTENER).load():
                listener.close()
        except OSError as error:
            errors.append(error)

    thread = threading.Thread(target=listen)
    thread.start()
    thread.join()
    if errors and errors[0].errno == errno.EBUSY:
        return (
            "Another program already supervises this process through seccomp, and Linux allows "
            "only one. On WSL2, `networkingMode=mirrored` does this: set it to `nat` in "
            ".wslconfig and run `wsl --shutdown`. Elsewhere, start outside that program."
        )
    if errors:
        return f"This kernel or container does not allow seccomp notifications ({errors[0]})."
    return None


def _tracing_obstacle() -> str | None:
    """The supervisor reads a call's arguments from the tool's memory. Tries that on a child."""
    child = os.posix_spawn(sys.executable, [sys.executable, "-I", "-S", "-c", _WAIT], {})
    try:
        os.close(os.open(f"/proc/{child}/mem", os.O_RDONLY))
    except OSError as error:
        return (
            f"This process may not read the memory of its own children ({error.strerror}), which "
            "the supervisor must. If /proc/sys/kernel/yama/ptrace_scope is above 1, run "
            "`sysctl kernel.yama.ptrace_scope=1`, or give this process CAP_SYS_PTRACE."
        )
    finally:
        os.kill(child, signal.SIGKILL)
        with suppress(ChildProcessError):  # the application ignores SIGCHLD
            os.waitpid(child, 0)
    return None
