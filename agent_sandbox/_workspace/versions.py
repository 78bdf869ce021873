"""The signed text with which a guest can name a version of a file that the host has had.

Without the signature, a guest that guessed a file's content could have any file overwritten.
"""

import hmac
import os

from agent_sandbox._checkpoints.keys import signature
from agent_sandbox._protocol.trees import Blob


class Signer:
    def __init__(self) -> None:
        """Blocks."""
        self._key = signature(b"the versions of a workspace's files")

    def version_of(self, path: str, blob: Blob) -> str:
        text = f"{blob.mode:o} {blob.digest}"
        tag = hmac.digest(self._key, os.fsencode(f"{text} {path}"), "sha256")
        return f"{text} {tag[:16].hex()}"

    def blob_in(self, path: str, version: str) -> Blob:
        """Raises ValueError unless this key has signed it, for this path."""
        mode, digest, _ = version.split(" ")
        blob = Blob(int(mode, 8), digest)
        if not hmac.compare_digest(os.fsencode(self.version_of(path, blob)), os.fsencode(version)):
            raise ValueError(version)
        return blob
