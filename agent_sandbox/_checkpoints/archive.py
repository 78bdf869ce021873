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

from agent_sandbox._checkpoints import keys
from agent_sandbox._checkpoints.manifest import FORMAT, VERSION, Manifest
from agent_sandbox._checkpoints.trees import Sink, Source
from agent_sandbox._errors import InvalidArgumentError, SandboxError, host_files
from agent_sandbox._files.atomic import replacing

# The first two and the manifest are the portable part.
FILES, INPUTS, MEMORY, ROOT = "files.tar", "inputs.tar", "memory.runs", "root.runs"
_MANIFEST, _SIGNATURE = "manifest.json", "manifest.hmac"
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
                if not (start := file.read(64)) or _START_OF_A_SAVE.match(start):
                    return
        if path.exists():
            raise InvalidArgumentError(
                f"{path} is not a saved sandbox, so it is not replaced. Choose another path."
            )


def write(path: Path, manifest: Manifest, parts: Mapping[str, Callable[[Sink], object]]) -> None:
    with (
        host_files(f"save to {path}"),
        replacing(Path(os.path.realpath(path)), 0o600, durably=True) as file,
        zipfile.ZipFile(file, "w") as save,
    ):
        for name, fill in parts.items():
            with save.open(name, "w", force_zip64=True) as member:
                fill(hashed := _Hashed(member))
            manifest.parts[name] = hashed.hash.hexdigest()
        save.writestr(_MANIFEST, text := manifest.model_dump_json(indent=1).encode())
        save.writestr(_SIGNATURE, keys.signature(text))


class Save:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading(), ExitStack() as stack:
            if path.exists() and not path.is_file():
                raise ValueError
            self._zip = stack.enter_context(zipfile.ZipFile(path))
            if any(member.compress_type != zipfile.ZIP_STORED for member in self._zip.infolist()):
                raise ValueError  # so that nothing in it is larger than the file itself
            text = self._zip.open(_MANIFEST).read(_MAX_MANIFEST_BYTES)
            self._check_version(fields := json.loads(text))
            self.manifest = Manifest.model_validate(fields)
            self.is_vouched_for = keys.vouches_for(text, self._zip.open(_SIGNATURE).read(64))
            stack.pop_all()

    def close(self) -> None:
        self._zip.close()

    @contextmanager
    def part(self, name: str) -> Iterator[Source]:
        """What the block makes of it must not be used unless the block ends well."""
        with self._reading(), self._zip.open(name) as member:
            yield (hashed := _Hashed(member))
            while hashed.read(1 << 20):
                pass
            if hashed.hash.hexdigest() != self.manifest.parts[name]:
                raise ValueError

    def copy(self, name: str, into: Sink) -> None:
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
        self._stream, self.hash = stream, hashlib.sha256()

    def write(self, data: bytes) -> None:
        self.hash.update(data)
        self._stream.write(data)

    def read(self, size: int) -> bytes:
        self.hash.update(data := self._stream.read(size))
        return data
