"""Runs Python's arguments as a more limited host would.

    python host.py LANDLOCK_ABI USER -m pytest ...

The system calls that Docker's default profile forbids are refused. An ABI of 0 takes Landlock
away; any other makes rulesets ask only for what that version knew, so the kernel enforces no more.
"""

import ctypes
import errno
import os
import runpy
import sys
from pathlib import Path

import landlockpy._syscall
from seccompy import Filter

FORBIDDEN_IN_DOCKER = """
    unshare setns mount umount2 pivot_root chroot pidfd_getfd process_madvise kcmp bpf keyctl
    add_key request_key perf_event_open userfaultfd io_uring_setup io_uring_enter io_uring_register
    open_by_handle_at fsopen fsmount move_mount open_tree mount_setattr
"""
NOBODY = 65534
O_PATH = 0o10000000


def open_way_to(paths):
    """Root's home is closed to others, and Python may be in it. Only this process sees this."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result):
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    closed = {p for path in paths for p in [path, *path.parents] if not p.stat().st_mode & 0o001}
    if closed:
        check(libc.unshare(0x20000))  # mounts of its own
        check(libc.mount(None, b"/", None, 0x44000, None))  # which do not spread
    for folder in sorted(closed):
        kept = {
            entry: os.open(entry, O_PATH)
            for entry in folder.iterdir()
            if any(path.is_relative_to(entry) or path == folder for path in paths)
        }
        check(libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, b"mode=755"))
        for entry, handle in kept.items():
            entry.mkdir() if os.path.isdir(f"/proc/self/fd/{handle}") else entry.touch()
            check(libc.mount(b"/proc/self/fd/%d" % handle, bytes(entry), None, 0x5000, None))
            os.close(handle)


def become_ordinary():
    needed = [Path(path) for path in (sys.base_prefix, sys.prefix, os.getcwd())]
    open_way_to([*needed, *map(Path.resolve, needed)])
    os.chdir(os.getcwd())
    os.setgroups([])
    os.setresgid(NOBODY, NOBODY, NOBODY)
    os.setresuid(NOBODY, NOBODY, NOBODY)
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # dumpable again, as after an exec
    os.environ.update(HOME="/nonexistent", USER="nobody", LOGNAME="nobody")


def main(abi, user, _, module, *arguments):
    if user == "ordinary" and os.geteuid() == 0:
        become_ordinary()
    container = Filter()
    for name in FORBIDDEN_IN_DOCKER.split():
        container.errno(name, errno.EPERM)
    container.errno("clone3", errno.ENOSYS)
    if abi == "0":
        container.errno("landlock_create_ruleset", errno.ENOSYS)
    else:
        capped = min(int(abi), landlockpy.abi_version())
        landlockpy._syscall.abi_version = lambda: capped
    container.load()
    sys.path[0] = os.getcwd()
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
