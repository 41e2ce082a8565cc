"""Spares each worker the standard library's fork hooks, which copy many of its pages.

They repair what other threads left behind, so a template with one thread does not need them.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# `Inheritance` does the work of random's hook.
_FOR_THREADS = ("threading", "logging", "concurrent.futures.thread", "random")

_register = os.register_at_fork
_held_back: list[dict[str, Any]] = []


def hold_back() -> None:
    """Call before `threading` is imported."""
    os.register_at_fork = _register_if_needed


def settle() -> None:
    """Call once the tool is imported."""
    os.register_at_fork = _register
    if len(sys._current_frames()) > 1:
        release()


def release() -> None:
    os.register_at_fork = _register
    while _held_back:
        _register(**_held_back.pop(0))


def _register_if_needed(**hooks: Any) -> None:
    if sys._getframe(1).f_globals.get("__name__") in _FOR_THREADS:
        _held_back.append(hooks)
    else:
        release()  # this hook may count on them to have run, to start a thread or draw a number
        _register(**hooks)
