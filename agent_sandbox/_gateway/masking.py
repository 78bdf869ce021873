"""Overwrites secrets in what a server sends back, wherever the chunks are cut."""

import base64
import html
import json
import re
from collections.abc import Collection
from urllib.parse import quote, quote_plus

# The base64 of anything shorter would turn up by chance.
_SHORTEST_ENCODED = 8


def spellings(value: str) -> set[bytes]:
    """The value as it is, and as JSON, a URL, HTML or base64 would hold it."""
    in_json = json.dumps(value)[1:-1]
    texts: tuple[str, ...] = (value, in_json, in_json.replace("/", "\\/"), html.escape(value))
    for escaped in ("<>&'+`\"", "<>&", "<>&'="):  # as .NET, Go and Gson write JSON
        for form in ("\\u{:04X}", "\\u{:04x}"):
            texts += (
                "".join(
                    form.format(ord(c)) if c in escaped else json.dumps(c)[1:-1] for c in value
                ),
            )
    in_urls = (quote(value), quote(value, safe=""), quote_plus(value))
    in_lower_case = (re.sub("%..", lambda code: code[0].lower(), text) for text in in_urls)
    found = {t.encode() for t in (*texts, *in_urls, *in_lower_case)}
    for offset in range(3 if len(value) >= _SHORTEST_ENCODED else 0):
        # Only the characters that do not depend on the bytes on either side.
        own = slice((8 * offset + 5) // 6, 8 * (offset + len(value)) // 6)
        shifted = bytes(offset) + value.encode()
        found |= {base64.b64encode(shifted)[own], base64.urlsafe_b64encode(shifted)[own]}
    return found


class Mask:
    """Keeps the length, so that a reply's framing stays true."""

    def __init__(self, hidden: Collection[bytes]) -> None:
        self._hidden = hidden
        self._most_held = max(map(len, hidden), default=1) - 1
        self._held = self._held_masked = b""

    def whole(self, data: bytes) -> bytes:
        return self._masked(data, data)

    def feed(self, data: bytes) -> bytes:
        """Holds back the end of an unfinished line, which may be the start of a secret.

        What is held never depends on whether it is such a start. If it did, a guest could guess
        the secret a byte at a time, by watching what a server's echo is delayed by.
        """
        if not self._hidden:
            return data
        raw = self._held + data
        masked = self._masked(raw, self._held_masked + data)
        cut = max(len(raw) - self._most_held, raw.rfind(b"\n") + 1)
        self._held, self._held_masked = raw[cut:], masked[cut:]
        return masked[:cut]

    def rest(self) -> bytes:
        return self._held_masked

    def _masked(self, raw: bytes, masked_so_far: bytes) -> bytes:
        masked = bytearray(masked_so_far)
        for secret in self._hidden:
            at = raw.find(secret)
            while at >= 0:
                masked[at : at + len(secret)] = b"*" * len(secret)
                at = raw.find(secret, at + 1)
        return bytes(masked)
