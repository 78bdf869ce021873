"""A save on disk: one uncompressed zip file, whose signed manifest holds its parts' hashes.

All of this blocks.
"""

import hashlib
import json
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from agent_sandbox._atomic import atomic_write
from agent_sandbox._checkpoints import keys
from agent_sandbox._checkpoints.manifest import FORMAT, VERSION, Manifest
from agent_sandbox._checkpoints.trees import Readable, Writable
from agent_sandbox._errors import InvalidArgumentError, SandboxError, host_files

# The first two and the manifest are the portable part.
FILES = "files.tar"
INPUTS = "inputs.tar"
MEMORY = "memory.runs"
ROOT = "root.runs"
_MANIFEST = "manifest.json"
_SIGNATURE = "manifest.hmac"
_NAME_IN_A_FOLDER = "sandbox.save"
# A zip's first header, with the length of its first member's name, and that name.
_START_OF_A_SAVE = re.compile(rb"PK\x03\x04.{22}\x09\0..files\.tar", re.DOTALL)
_MAX_MANIFEST_BYTES = 64 * 1024 * 1024
_DAMAGE = (ValueError, LookupError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError)


def file_at(path: Path) -> Path:
    return path / _NAME_IN_A_FOLDER if path.is_dir() else path


def check_replaceable(path: Path) -> None:
    with host_files(f"save to {path}"):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(64)
            if not start or _START_OF_A_SAVE.match(start):
                return
        if path.exists():
            raise InvalidArgumentError(
                f"{path} is not a saved sandbox, so it is not replaced. Choose another path."
            )


def write(
    path: Path, manifest: Manifest, parts: Mapping[str, Callable[[Writable], object]]
) -> None:
    with (
        host_files(f"save to {path}"),
        atomic_write(Path(os.path.realpath(path)), 0o600, durably=True) as file,
        zipfile.ZipFile(file, "w") as save,
    ):
        for name, fill in parts.items():
            with save.open(name, "w", force_zip64=True) as member:
                hashed = _Hashed(member)
                fill(hashed)
            manifest.parts[name] = hashed.hash.hexdigest()
        text = manifest.model_dump_json(indent=1).encode()
        save.writestr(_MANIFEST, text)
        save.writestr(_SIGNATURE, keys.signature(text))


class Save:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading(), ExitStack() as stack:
            if path.exists() and not path.is_file():
                raise ValueError
            self._zip = stack.enter_context(zipfile.ZipFile(path))
            if any(member.compress_type != zipfile.ZIP_STORED for member in self._zip.infolist()):
                # Without compression, nothing in it is larger than the file itself.
                raise ValueError
            text = self._zip.open(_MANIFEST).read(_MAX_MANIFEST_BYTES)
            fields = json.loads(text)
            self._check_version(fields)
            self.manifest = Manifest.model_validate(fields)
            signature = self._zip.open(_SIGNATURE).read(64)
            self.is_trusted = keys.is_signed_by_this_user(text, signature)
            stack.pop_all()

    def close(self) -> None:
        self._zip.close()

    @contextmanager
    def part(self, name: str) -> Iterator[Readable]:
        """What the block makes of it must not be used unless the block ends well."""
        with self._reading(), self._zip.open(name) as member:
            hashed = _Hashed(member)
            yield hashed
            while hashed.read(1 << 20):
                pass
            if hashed.hash.hexdigest() != self.manifest.parts[name]:
                raise ValueError

    def copy(self, name: str, into: Writable) -> None:
        with self.part(name) as source:
            while data := source.read(1 << 20):
                into.write(data)

    def _check_version(self, fields: object) -> None:
        if not isinstance(fields, dict) or fields["format"] != FORMAT:
            raise ValueError
        if fields["version"] != VERSION:
            raise InvalidArgumentError(
                f"{self.path} is a save of version {fields['version']!r:.20}, and this release "
                f"reads up to {VERSION}. Upgrade agent-microvm."
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with host_files(f"load {self.path}"):
                yield
        except SandboxError:
            raise
        except _DAMAGE:
            raise InvalidArgumentError(
                f"{self.path} is not a saved sandbox, or is damaged. If only its memory image "
                "is, files_only=True still loads its files."
            ) from None


class _Hashed:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.hash = hashlib.sha256()

    def write(self, data: bytes) -> None:
        self.hash.update(data)
        self._stream.write(data)

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.hash.update(data)
        return data
