"""Reads /proc. A process can end at any moment, so what is gone reads as empty."""

import os
from contextlib import suppress
from typing import NamedTuple


class TcpSocket(NamedTuple):
    is_connecting: bool
    queued: int  # bytes, in both directions


def group_of(pid: int | str) -> int | None:
    with suppress(ValueError, OSError, OverflowError):
        return os.getpgid(int(pid))
    return None


def read_fields(path: str) -> dict[str, int]:
    """The numbers in a file of "Name: value" lines, with sizes in bytes."""
    fields = {}
    for line in _read(path).split(b"\n"):
        name, *rest = line.decode("latin-1").split() or [""]
        if rest and rest[0].isascii() and rest[0].isdigit():
            fields[name[:-1]] = int(rest[0]) * (1024 if rest[1:] == ["kB"] else 1)
    return fields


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
    lines = [
        line for name in ("tcp", "tcp6") for line in _read(f"/proc/net/{name}").splitlines()[1:]
    ]
    return {
        int(row[9]): TcpSocket(row[3] == b"02", sum(int(n, 16) for n in row[4].split(b":")))
        for row in map(bytes.split, lines)
    }


def setting(name: str) -> int:
    """The number in a file of /proc/sys, or 0 if this kernel does not show it."""
    return int(_read(f"/proc/sys/{name}") or 0)


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""


def _list(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []
