"""Whether this machine has what the wall is made of."""

import platform
import sys
from functools import cache

WAY_OUT = (
    "To run tools without confining them, set `isolation: process` in the policy or pass "
    "`--isolation process`. `sandbox doctor` shows what each mode enforces here."
)


@cache
def obstacle() -> str | None:
    """Why tools cannot be confined here, if they cannot."""
    if sys.platform != "linux":
        return f"Confining tools needs Linux, and this is {platform.system()}."
    if platform.machine() not in ("x86_64", "aarch64") or sys.maxsize < 2**32:
        return "Confining tools needs a 64-bit Python on x86-64 or aarch64."
    import seccompy

    if not landlock_version():
        return (
            "This kernel has no Landlock. It needs Linux 5.13 or later with `landlock` in its "
            "`lsm=` list, and a container must allow the landlock_* system calls."
        )
    try:
        seccompy.notify.sizes()
    except OSError as error:
        return f"This kernel or container does not allow seccomp notifications ({error})."
    return None


def landlock_version() -> int:
    import landlockpy

    try:
        return landlockpy.abi_version()
    except OSError:  # an old container profile answers EPERM
        return 0
