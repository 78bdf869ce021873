"""Objects in S3, Google Cloud Storage or Azure, through obstore.

obstore reads each service's usual environment variables for its endpoint and credentials.
"""

import errno
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, cast

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, NotFoundError, PreconditionError
from obstore.store import ObjectStore, from_url

from agent_sandbox._errors import SandboxError
from agent_sandbox._store.objects import Listed, Objects, Release, Versioned

if TYPE_CHECKING:
    from obstore import PutMode

# A bucket has no locks, so a claim lasts while its holder keeps writing the object again.
_RENEW_SECONDS = 3.0
_CLAIM_SECONDS = 12.0
_RETRY_SECONDS = 10
_MAX_RETRIES = 4
_PARALLEL_PARTS = 2
_DELETE_BATCH = 1000
_MAX_PROBLEM_LENGTH = 500
_MISSING = (FileNotFoundError, NotFoundError)


class CloudObjects(Objects):
    poll_seconds = 30.0

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._clients: dict[int, ObjectStore] = {}

    def exists(self, name: str) -> bool:
        return self._modified(name) is not None

    def read_versioned(self, name: str) -> Versioned | None:
        with self._reporting_faults(), suppress(*_MISSING):
            response = obstore.get(self._client, name)
            version = _version_in(response.meta)
            return Versioned(bytes(response.bytes()), version)
        return None

    def read_ranges(self, name: str, ranges: Sequence[tuple[int, int]]) -> list[bytes] | None:
        starts = [start for start, _ in ranges]
        sizes = [size for _, size in ranges]
        with self._reporting_faults(), suppress(*_MISSING):
            try:
                pieces = obstore.get_ranges(self._client, name, starts=starts, lengths=sizes)
            except BaseError:
                # A service refuses a range past the end, which is damage and not a passing fault.
                if obstore.head(self._client, name)["size"] >= max(map(sum, ranges)):
                    raise
                return [b""] * len(ranges)
            return [bytes(piece) for piece in pieces]
        return None

    def write(self, name: str, content: bytes | Path, *, durably: bool = True) -> None:
        with self._reporting_faults():
            obstore.put(self._client, name, content, max_concurrency=_PARALLEL_PARTS)

    def swap(self, name: str, data: bytes, expected: Versioned | None) -> bool:
        return self._write_if(name, data, "create" if expected is None else expected.version) != {}

    def claim(self, name: str, data: bytes) -> Release | None:
        version = self._write_if(name, data, "create")
        if not version:
            return None
        released = threading.Event()
        arguments = (name, data, version, released)
        threading.Thread(target=self._renew, args=arguments, daemon=True).start()
        return released.set

    def is_claimed(self, name: str) -> bool:
        modified = self._modified(name)
        return modified is not None and time.time() - modified < _CLAIM_SECONDS

    def list(self, folder: str) -> Iterator[Listed]:
        with self._reporting_faults():
            for page in obstore.list(self._client, folder, chunk_size=1000):
                for found in page:
                    yield Listed(found["path"], found["size"], found["last_modified"].timestamp())

    def delete(self, names: Sequence[str]) -> None:
        with self._reporting_faults():
            for start in range(0, len(names), _DELETE_BATCH):
                batch = names[start : start + _DELETE_BATCH]
                try:
                    obstore.delete(self._client, batch)
                except _MISSING:
                    # Some services stop at the first object that another process has removed.
                    for name in batch:
                        with suppress(*_MISSING):
                            obstore.delete(self._client, name)

    @property
    def _client(self) -> ObjectStore:
        """A forked child must not use its parent's connections."""
        pid = os.getpid()
        if pid not in self._clients:
            self._clients[pid] = from_url(
                self.location,
                retry_config={
                    "max_retries": _MAX_RETRIES,
                    "retry_timeout": timedelta(seconds=_RETRY_SECONDS),
                },
            )
        return self._clients[pid]

    def _connect(self) -> None:
        """The client connects at its first request."""

    def _modified(self, name: str) -> float | None:
        with self._reporting_faults(), suppress(*_MISSING):
            return obstore.head(self._client, name)["last_modified"].timestamp()
        return None

    def _write_if(self, name: str, data: bytes, condition: object) -> dict[str, object]:
        """Returns the new version, which is empty if the condition did not hold."""
        with self._reporting_faults(), suppress(AlreadyExistsError, PreconditionError):
            return _version_in(
                obstore.put(self._client, name, data, mode=cast("PutMode", condition))
            )
        return {}

    def _renew(
        self, name: str, data: bytes, version: dict[str, object], released: threading.Event
    ) -> None:
        """The write is conditional, so that it never brings back what has been deleted."""
        while version and not released.wait(_RENEW_SECONDS):
            with suppress(SandboxError):
                version = self._write_if(name, data, version)

    @contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except SandboxError:
            raise
        except (BaseError, OSError) as error:
            # The first paragraph is the cause. The rest is a dump of Rust's structures.
            cause = " ".join(str(error).partition("\n\n")[0].split())[:_MAX_PROBLEM_LENGTH]
            remedy = "Check the bucket, the network, and the credentials in the environment"
            raise self.fault(errno.EIO, f"{cause.rstrip('.')}. {remedy}") from error


def _version_in(facts: Mapping[str, object]) -> dict[str, object]:
    """Each service uses one of these, or both. obstore refuses the other as None."""
    return {name: facts[name] for name in ("e_tag", "version") if facts[name] is not None}
