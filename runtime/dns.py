"""Just enough of DNS to answer a stub resolver. No query ever leaves the guest."""

import socket
import struct
from typing import NamedTuple

_HEADER = struct.Struct("!HHHHHH")
_ADDRESS_RECORD = 1
_ANSWERED, _NO_SUCH_NAME = 0x8580, 0x8583
_THE_NAME_ASKED_FOR = 0xC000 | _HEADER.size


class Query(NamedTuple):
    id: int
    name: str
    wants_address: bool
    question: bytes

    def answer(self, address: str | None) -> bytes:
        header = _HEADER.pack(self.id, _ANSWERED, 1, int(address is not None), 0, 0)
        if address is None:
            return header + self.question
        record = struct.pack("!HHHIH", _THE_NAME_ASKED_FOR, _ADDRESS_RECORD, 1, 0, 4)
        return header + self.question + record + socket.inet_aton(address)

    def refusal(self) -> bytes:
        return _HEADER.pack(self.id, _NO_SUCH_NAME, 1, 0, 0, 0) + self.question


def read_query(packet: bytes) -> Query | None:
    labels, at = [], _HEADER.size
    try:
        while size := packet[at]:
            labels.append(packet[at + 1 : at + 1 + size].decode("latin-1").lower())
            at += 1 + size
        kind, _ = struct.unpack_from("!HH", packet, at + 1)
    except (IndexError, struct.error):
        return None
    question = packet[_HEADER.size : at + 5]
    return Query(
        _HEADER.unpack_from(packet)[0], ".".join(labels), kind == _ADDRESS_RECORD, question
    )
