"""What forks would otherwise share with each other: random numbers, and open files."""

import fcntl
import gc
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MOST_DESCRIPTORS = 512


class Inheritance:
    """Taken once in the template, after the tool's modules are imported."""

    def __init__(self, own_descriptor: int) -> None:
        self.descriptors = [
            number
            for number in range(3, MOST_DESCRIPTORS)
            if number != own_descriptor and os.path.lexists(f"/proc/self/fd/{number}")
        ]
        gc.unfreeze()  # what an import has frozen would not be found
        self.seeded = _instances("random", "Random")
        self.bit_generators = _instances("numpy.random", "BitGenerator")

    def renew(self) -> None:
        for generator in self.seeded:
            generator.seed()
        for generator in self.bit_generators:
            generator.state = type(generator)().state
        for number in self.descriptors:
            fresh = _reopen(number)
            os.dup2(fresh, number, inheritable=False)
            os.close(fresh)


def _instances(module: str, name: str) -> list[Any]:
    kind = getattr(sys.modules.get(module), name, None)
    return [found for found in gc.get_objects() if issubclass(type(found), kind)] if kind else []


def _reopen(number: int) -> int:
    """A file gets a position of its own. A socket or pipe would link one call to the next."""
    if not stat.S_ISREG(os.fstat(number).st_mode):
        return os.open(os.devnull, os.O_RDWR)
    flags = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    try:
        fresh = os.open(f"/proc/self/fd/{number}", flags)
    except PermissionError:  # in the template's scratch folder, which workers cannot write
        return os.open(os.devnull, os.O_RDWR)
    os.lseek(fresh, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
    return fresh
