"""The key that signs a user's saves. A memory image is code that a VMM must trust."""

import hmac
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from agent_sandbox._errors import InvalidArgumentError, host_files
from agent_sandbox._privacy import make_private

_KEY_BYTES = 32


def key_path() -> Path:
    """Outside the cache, which may be removed at any time."""
    return user_state_path("agent-microvm") / "save.key"


def signature(manifest: bytes) -> bytes:
    path = key_path()
    with host_files(f"make the key {path}", "Set XDG_STATE_HOME to a folder that can be written."):
        if not path.exists():
            make_private(path.parent)
            with tempfile.NamedTemporaryFile(dir=path.parent) as new:
                new.write(os.urandom(_KEY_BYTES))
                new.flush()
                os.fsync(new.fileno())
                # Another process may have been first.
                with suppress(FileExistsError):
                    os.link(new.name, path)
        return _signed(manifest, path)


def is_signed_by_this_user(manifest: bytes, given: bytes) -> bool:
    with host_files(f"read the key {key_path()}"), suppress(FileNotFoundError):
        return hmac.compare_digest(_signed(manifest, key_path()), given)
    return False


def _signed(manifest: bytes, path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        key = file.read(_KEY_BYTES + 1)
    is_private = os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o77)
    if not is_private or len(key) != _KEY_BYTES:
        raise InvalidArgumentError(
            f"The key {path} is damaged, or open to other users. Run `chmod 600` on it, or remove "
            "it; earlier saves then load only with files_only=True."
        )
    return hmac.new(key, manifest, "sha256").hexdigest().encode()
