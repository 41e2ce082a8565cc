"""Keeps a tool's signal handlers from interrupting the calls that wait for the supervisor.

Python does not expect EINTR from these calls, and even takes an interrupted `connect` for a
successful one. Most tools set no handler, so nothing is wrapped until one does.
"""

import _signal  # type: ignore[import-not-found]
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SUPERVISED = """
    chmod fchmod utime fork kill killpg mkdir mkfifo rename replace link symlink
    stat lstat access readlink chdir listdir scandir remove unlink rmdir
"""
_ON_SOCKETS = "connect connect_ex bind listen getsockname getpeername"
_set_handler = _signal.signal


def install() -> None:
    _signal.signal = _shield_and_set_handler


def _shield_and_set_handler(number: int, handler: object) -> Any:
    # asyncio handles SIGINT in every call, and the supervisor sees to SIGCHLD.
    if callable(handler) and number not in (_signal.SIGINT, _signal.SIGCHLD):
        import socket

        _signal.signal = _set_handler
        for owner, names in ((os, _SUPERVISED), (socket.socket, _ON_SOCKETS)):
            for name in names.split():
                setattr(owner, name, _shielded(getattr(owner, name)))
    return _set_handler(number, handler)


def _shielded(function: Any) -> Any:
    def call(*arguments: object, **options: object) -> Any:
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            return function(*arguments, **options)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)

    for abilities in (
        os.supports_fd,
        os.supports_dir_fd,
        os.supports_follow_symlinks,
        os.supports_effective_ids,
    ):
        if function in abilities:
            abilities.add(call)
    return call
