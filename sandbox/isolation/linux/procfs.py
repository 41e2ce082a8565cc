"""Reads /proc. A process can end at any moment, so what is gone reads as empty."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

_FIELD = re.compile(r"^(\w+):[ \t]+(\d+)( kB$)?(?!\S)", re.ASCII | re.MULTILINE)


class TcpSocket(NamedTuple):
    is_connecting: bool
    queued: int  # bytes, in both directions


def group_of(pid: int | str) -> int | None:
    try:  # not `suppress`, which is slow, since the meter asks about every process
        return os.getpgid(int(pid))
    except ValueError, OSError, OverflowError:
        return None


def process_of(thread: int) -> int | None:
    return read_fields(f"/proc/{thread}/status").get("Tgid")


def read_fields(path: str) -> dict[str, int]:
    """The numbers in a file of "Name: value" lines, with sizes in bytes."""
    found = _FIELD.findall(_read(path).decode("latin-1"))
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in found}


def process_state(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the name."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def living_folder(pid: int) -> str:
    """The folder of a thread that still runs. Once the first has ended, /proc/PID shows little."""
    threads = _list(f"/proc/{pid}/task") if process_state(pid)[:1] == [b"Z"] else []
    return f"/proc/{pid}/task/{threads[-1]}" if threads else f"/proc/{pid}"


def open_files(folder: str) -> dict[str, os.stat_result]:
    """What a process holds, by descriptor."""
    found = {}
    for number in _list(f"{folder}/fd"):
        with suppress(OSError):
            found[number] = os.stat(f"{folder}/fd/{number}")
    return found


def tcp_sockets() -> dict[int, TcpSocket]:
    """Those that listen, connect or are connected, by inode. Reading them takes milliseconds."""
    return {int(row[9]): TcpSocket(row[3] == b"02", _queued(row)) for row in _rows("tcp", "tcp6")}


def all_tcp_bytes() -> int | None:
    """The most that all the machine's TCP sockets hold, if the kernel keeps count of it."""
    found = re.search(rb"(?m)^TCP: .* mem (\d+)$", _read("/proc/net/sockstat"))
    if not found or setting("net/core/bypass_prot_mem"):
        return None
    unreported = (setting("net/core/mem_pcpu_rsv") or 256) * (os.cpu_count() or 1)  # pages
    return (int(found[1]) + unreported) * os.sysconf("SC_PAGESIZE")


def unheld_tcp_bytes(ports: Collection[int]) -> int:
    """What is queued to or from these ports, in sockets that are closed or not yet accepted."""
    rows = (row for row in _rows("tcp", "tcp6") if row[9] == b"0")
    return sum(_queued(row) for row in rows if any(int(end[-4:], 16) in ports for end in row[1:3]))


def unaccepted_unix_sockets(names: Collection[bytes]) -> int:
    """How many connections wait at the listeners whose files have these names."""
    return sum(row[6:7] == [b"0"] and os.path.basename(row[-1]) in names for row in _rows("unix"))


def setting(name: str) -> int:
    """The number in a file of /proc/sys, or 0 if this kernel does not show it."""
    return int(_read(f"/proc/sys/{name}") or 0)


def _rows(*tables: str) -> list[list[bytes]]:
    return [line.split() for name in tables for line in _read(f"/proc/net/{name}").splitlines()[1:]]


def _queued(row: list[bytes]) -> int:
    return sum(int(amount, 16) for amount in row[4].split(b":"))


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""


def _list(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []
