"""A log's lines. Each ends in the SHA-256 of its own bytes before that, which name the last."""

import hashlib
import json
import re

from agent_sandbox._audit.events import Event

OPENING = b'{"version":'
SEAL = re.compile(rb',"hash":"([0-9a-f]{64})"\}\r?$\n?', re.MULTILINE)
SEAL_BYTES = len(b',"hash":""}\n') + 64


def sealed(event: Event, previous: str | None) -> tuple[bytes, str]:
    """The event's line, in ASCII so that `cat` is safe, and its hash."""
    body = json.dumps(event | {"prev": previous}, separators=(",", ":"))[:-1].encode()
    own = digest(body)
    return b'%s,"hash":"%s"}\n' % (body, own.encode()), own


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
