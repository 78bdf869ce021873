"""Just enough of DNS to answer a stub resolver. No query ever leaves the guest."""

import socket
import struct
from typing import NamedTuple

_HEADER = struct.Struct("!HHHHHH")
_ADDRESS_RECORD = 1
_ANSWERED = 0x8580
_NO_SUCH_NAME = 0x8583
_POINTER_TO_QUESTION = 0xC000 | _HEADER.size


class Query(NamedTuple):
    id: int
    name: str
    wants_address: bool
    question: bytes

    def answer(self, address: str | None) -> bytes:
        header = _HEADER.pack(self.id, _ANSWERED, 1, int(address is not None), 0, 0)
        if address is None:
            return header + self.question
        record = struct.pack("!HHHIH", _POINTER_TO_QUESTION, _ADDRESS_RECORD, 1, 0, 4)
        return header + self.question + record + socket.inet_aton(address)

    def refusal(self) -> bytes:
        return _HEADER.pack(self.id, _NO_SUCH_NAME, 1, 0, 0, 0) + self.question


def read_query(packet: bytes) -> Query | None:
    labels = []
    offset = _HEADER.size
    try:
        while size := packet[offset]:
            label = packet[offset + 1 : offset + 1 + size]
            labels.append(label.decode("latin-1").lower())
            offset += 1 + size
        record_type, _ = struct.unpack_from("!HH", packet, offset + 1)
    except (IndexError, struct.error):
        return None
    return Query(
        id=_HEADER.unpack_from(packet)[0],
        name=".".join(labels),
        wants_address=record_type == _ADDRESS_RECORD,
        question=packet[_HEADER.size : offset + 5],
    )
