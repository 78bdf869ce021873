"""Overwrites secrets in what a server sends back, wherever the chunks are cut."""

import base64
import html
import json
import re
from collections.abc import Collection
from urllib.parse import quote, quote_plus

# The base64 of anything shorter would turn up by chance.
_MIN_BASE64_CHARS = 8
# .NET, Go and Gson, in that order, write these characters as \uXXXX in JSON.
_JSON_ESCAPED_CHARACTERS = ("<>&'+`\"", "<>&", "<>&'=")


def spellings(value: str) -> set[bytes]:
    """Return the value as it is, and as JSON, a URL, HTML or base64 would encode it."""
    texts = {value, html.escape(value)} | _json_spellings(value) | _url_spellings(value)
    return {text.encode() for text in texts} | _base64_spellings(value)


def _json_spellings(value: str) -> set[str]:
    plain = _json_escape(value)
    found = {plain, plain.replace("/", "\\/")}
    for escaped in _JSON_ESCAPED_CHARACTERS:
        for form in ("\\u{:04X}", "\\u{:04x}"):
            parts = (form.format(ord(c)) if c in escaped else _json_escape(c) for c in value)
            found.add("".join(parts))
    return found


def _json_escape(text: str) -> str:
    return json.dumps(text)[1:-1]


def _url_spellings(value: str) -> set[str]:
    upper_case = {quote(value), quote(value, safe=""), quote_plus(value)}
    lower_case = {re.sub("%..", lambda code: code[0].lower(), text) for text in upper_case}
    return upper_case | lower_case


def _base64_spellings(value: str) -> set[bytes]:
    """Encode the value at each of the three alignments that it can have within longer data."""
    if len(value) < _MIN_BASE64_CHARS:
        return set()
    found = set()
    for offset in range(3):
        # Only these characters do not depend on the bytes on either side of the value.
        start = (8 * offset + 5) // 6
        end = 8 * (offset + len(value)) // 6
        shifted = bytes(offset) + value.encode()
        found.add(base64.b64encode(shifted)[start:end])
        found.add(base64.urlsafe_b64encode(shifted)[start:end])
    return found


class Mask:
    """Overwrites secrets with `*`. The length is kept, so that a reply's framing stays correct.

    `hidden` may grow between two chunks.
    """

    def __init__(self, hidden: Collection[bytes]) -> None:
        self._hidden = hidden
        self._held = b""
        self._held_masked = b""

    def whole(self, data: bytes) -> bytes:
        """Mask a complete piece of data, such as a header."""
        return self._masked(data, data)

    def feed(self, data: bytes) -> bytes:
        """Mask the next chunk, and hold back the end of an unfinished line: it may start a secret.

        How much is held never depends on whether it does start one. Otherwise a guest could guess
        the secret a byte at a time, by watching which of a server's echoes are delayed.
        """
        if not self._hidden:
            return data
        raw = self._held + data
        masked = self._masked(raw, self._held_masked + data)
        max_held_bytes = max(map(len, self._hidden)) - 1
        cut = max(len(raw) - max_held_bytes, raw.rfind(b"\n") + 1)
        self._held = raw[cut:]
        self._held_masked = masked[cut:]
        return masked[:cut]

    def rest(self) -> bytes:
        """Return what is still held back, after the last chunk."""
        return self._held_masked

    def _masked(self, raw: bytes, masked_so_far: bytes) -> bytes:
        masked = bytearray(masked_so_far)
        for secret in self._hidden:
            at = raw.find(secret)
            while at >= 0:
                masked[at : at + len(secret)] = b"*" * len(secret)
                at = raw.find(secret, at + 1)
        return bytes(masked)
