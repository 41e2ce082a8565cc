"""Just enough DNS to answer a tool's address look-ups. No query is ever passed on."""

import re
import struct
from ipaddress import ip_address
from typing import NamedTuple

_VERSION_OF_TYPE = {1: 4, 28: 6}  # A and AAAA
_LABEL = re.compile(rb"[A-Za-z0-9_-]{1,63}")
_HEADER = 12
_MOST_ANSWERS = 32


class Question(NamedTuple):
    name: str
    kind: int
    packet: bytes  # up to the end of the question

    @property
    def wants_address(self) -> bool:
        return self.kind in _VERSION_OF_TYPE


def read_question(packet: bytes) -> Question:
    """Raises ValueError for anything but a question about a plain host name."""
    labels, at = [], _HEADER
    while at < len(packet) and (length := packet[at]):
        labels.append(packet[at + 1 : at + 1 + length])
        at += 1 + length
    if len(packet) < at + 5 or at > _HEADER + 255 or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("not a question about a host name")
    kind = int.from_bytes(packet[at + 1 : at + 3])
    return Question(b".".join(labels).decode().lower(), kind, packet[: at + 5])


def answer(question: Question, addresses: list[str] | None) -> bytes:
    """`addresses` is None if there is no such name."""
    version = _VERSION_OF_TYPE.get(question.kind)
    packed = [a.packed for a in map(ip_address, addresses or ()) if a.version == version]
    records = [
        struct.pack("!HHHIH", 0xC000 | _HEADER, question.kind, 1, 0, len(address)) + address
        for address in packed[:_MOST_ANSWERS]
    ]
    flags = 0x8180 | (3 if addresses is None else 0)
    header = question.packet[:2] + struct.pack("!5H", flags, 1, len(records), 0, 0)
    return header + question.packet[_HEADER:] + b"".join(records)
