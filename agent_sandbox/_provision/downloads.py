"""Fetches upstream's releases, each pinned by its hash."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox import _settings
from agent_sandbox._cache.cache import progress
from agent_sandbox._provision.tools import ToolFailed

_READ_SECONDS = 15
_CONNECT_SECONDS = 5
_TOTAL_SECONDS = 900
_MAX_DOWNLOAD_BYTES = 512 * 1024 * 1024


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
        hasher = hashlib.new(self.algorithm)
        deadline = time.monotonic() + _TOTAL_SECONDS
        timeout = httpx.Timeout(_READ_SECONDS, connect=_CONNECT_SECONDS)
        try:
            with (
                httpx.stream("GET", self.url, follow_redirects=True, timeout=timeout) as response,
                path.open("wb") as file,
            ):
                if response.status_code != httpx.codes.OK:
                    raise ToolFailed(f"{self.url} answered {response.status_code}")
                for chunk in response.iter_bytes():
                    hasher.update(chunk)
                    file.write(chunk)
                    if file.tell() > _MAX_DOWNLOAD_BYTES or time.monotonic() > deadline:
                        raise ToolFailed(f"{self.url} is too large or too slow")
        except httpx.HTTPError as error:
            raise ToolFailed(f"{self.url} cannot be reached ({error})") from None
        if hasher.hexdigest() != self.digest:
            raise ToolFailed(f"{self.url} does not have the {self.algorithm} that is pinned")
