"""The hash chain. Each line holds the previous line's hash, and ends in the SHA-256 of itself."""

import hashlib
import json
import re

from agent_sandbox._audit.events import Event

LINE_PREFIX = b'{"version":'
HASH_SUFFIX = re.compile(rb',"hash":"([0-9a-f]{64})"\}\r?$\n?', re.MULTILINE)
HASH_SUFFIX_BYTES = len(b',"hash":""}\n') + 64


def encode_line(event: Event, previous: str | None) -> tuple[bytes, str]:
    """Return the event's line and its hash. The line is ASCII, so it is safe to print."""
    text = json.dumps(event | {"prev": previous}, separators=(",", ":"))
    body = text.removesuffix("}").encode()
    line_hash = digest(body)
    line = b'%s,"hash":"%s"}\n' % (body, line_hash.encode())
    return line, line_hash


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
