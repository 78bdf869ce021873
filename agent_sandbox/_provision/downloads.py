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

        from agent_sandbox._outbound.client import new_client, read_with_retries

        progress(f"Downloading {self.url}")
        deadline = time.monotonic() + _TOTAL_SECONDS
        try:
            with new_client(httpx.Timeout(_READ_SECONDS, connect=_CONNECT_SECONDS)) as client:
                read_with_retries(
                    lambda: client.send(client.build_request("GET", self.url), stream=True),
                    lambda response: self._write(response, path, deadline),
                )
        except httpx.HTTPError as error:
            raise ToolFailed(f"{self.url} cannot be reached ({error})") from None
        with path.open("rb") as file:
            if hashlib.file_digest(file, self.algorithm).hexdigest() != self.digest:
                raise ToolFailed(f"{self.url} does not have the {self.algorithm} that is pinned")

    def _write(self, response: "httpx.Response", path: Path, deadline: float) -> None:
        if response.status_code != HTTPStatus.OK:
            raise ToolFailed(f"{self.url} answered {response.status_code}")
        with path.open("wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                if file.tell() > _MAX_DOWNLOAD_BYTES or time.monotonic() > deadline:
                    raise ToolFailed(f"{self.url} is too large or too slow")
