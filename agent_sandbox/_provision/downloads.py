"""Fetches upstream's releases, each pinned by its hash."""

import hashlib
import time
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from agent_sandbox import _settings
from agent_sandbox._cache.cache import progress
from agent_sandbox._provision.tools import ToolFailed

if TYPE_CHECKING:
    import httpx

_READ_SECONDS = 15
_CONNECT_SECONDS = 5
_TOTAL_SECONDS = 900
_MAX_DOWNLOAD_BYTES = 512 * 1024 * 1024


def http_client(read_seconds: float = _READ_SECONDS) -> "httpx.Client":
    """Return a client that follows redirects, and uses the host's proxy and certificates.

    It repeats a GET or a HEAD after a passing fault, until the body begins. A wrong setting of the
    host's is raised by a request, as an `httpx.HTTPError` that names it. Close the client.
    """
    import httpx

    from agent_sandbox._outbound.client import new_client

    return new_client(httpx.Timeout(read_seconds, connect=_CONNECT_SECONDS))


@dataclass(frozen=True)
class Download:
    url: str
    algorithm: str
    digest: str

    def save(self, path: Path) -> None:
        """Download the file to `path`, and raise ToolFailed unless it has the pinned hash."""
        if not _settings.downloads_allowed():
            raise ToolFailed("AGENT_SANDBOX_DOWNLOADS=0 forbids downloading it")
        import httpx

        progress(f"Downloading {self.url}")
        deadline = time.monotonic() + _TOTAL_SECONDS
        try:
            with http_client() as client:
                self._fetch(client, path, deadline)
        except httpx.HTTPError as error:
            raise ToolFailed(f"{self.url} cannot be reached ({error})") from None
        with path.open("rb") as file:
            if hashlib.file_digest(file, self.algorithm).hexdigest() != self.digest:
                raise ToolFailed(f"{self.url} does not have the {self.algorithm} that is pinned")

    def _fetch(self, client: "httpx.Client", path: Path, deadline: float) -> None:
        """Start again if the body breaks off. The client retries all that comes before it."""
        from agent_sandbox._outbound.client import PASSING_ERRORS, RETRY_PAUSES

        pauses = list(RETRY_PAUSES)
        while True:
            with client.stream("GET", self.url) as response:
                try:
                    return self._write(response, path, deadline)
                except PASSING_ERRORS:
                    if not pauses:
                        raise
            time.sleep(pauses.pop(0))

    def _write(self, response: "httpx.Response", path: Path, deadline: float) -> None:
        if response.status_code != HTTPStatus.OK:
            raise ToolFailed(f"{self.url} answered {response.status_code}")
        with path.open("wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                if file.tell() > _MAX_DOWNLOAD_BYTES or time.monotonic() > deadline:
                    raise ToolFailed(f"{self.url} is too large or too slow")
