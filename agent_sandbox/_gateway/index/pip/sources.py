"""The indexes that the host's pip uses. Their addresses and credentials stay on the host."""

import subprocess
import sys
import urllib.request
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, suppress
from functools import cache
from netrc import NetrcParseError
from os import environ
from pathlib import Path

import httpx

from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._gateway.index.pip.pages import Distribution, belongs_to, read_page
from agent_sandbox._gateway.index.transport import (
    RAW,
    check_status,
    get,
    index_client,
    read_page_bytes,
)
from agent_sandbox._protocol.frames import MAX_PAYLOAD
from agent_sandbox._provision.pip_config import pip_settings

_ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.5"


class Sources:
    """A client for the host's indexes and `find-links`. Creating one blocks."""

    def __init__(self) -> None:
        pip = pip_settings()
        indexes = [pip.get("index-url") or _default_index_url()]
        indexes += pip.get("extra-index-url", "").split()
        if pip.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            indexes = []
        self._logins: dict[httpx.URL, httpx.Auth] = {}
        self._indexes = [self._without_login(index).rstrip("/") for index in indexes]
        self._links = [
            self._without_login(location) for location in pip.get("find-links", "").split()
        ]
        self._netrc: httpx.Auth | None = None
        with suppress(OSError, NetrcParseError):
            self._netrc = httpx.NetRCAuth(environ.get("NETRC"))
        self._client = index_client(pip)

    async def files_of(self, name: str) -> dict[str, Distribution]:
        """Return the package's files by name, from all sources. The earliest source wins.

        As with pip, an index that fails is an error only if no other has the package.
        """
        found: dict[str, Distribution] = {}
        failure = None
        index_pages = [f"{index}/{name}/" for index in self._indexes]
        for url in index_pages + self._links:
            try:
                files = await self._page(name, url)
            except Unreachable as error:
                failure = error
            else:
                found = {file.filename: file for file in files} | found
        if failure and not found:
            raise failure
        return found

    async def content_of(self, file: Distribution) -> AsyncGenerator[bytes]:
        if file.url.startswith("file:"):
            try:
                with _path_of(file.url).open("rb") as local:
                    while data := local.read(MAX_PAYLOAD):
                        yield data
            except OSError:
                raise Unreachable("the host cannot read its file") from None
            return
        async with self._get(file.url, RAW) as response:
            check_status(response)
            async for data in response.aiter_raw():
                yield data

    async def close(self) -> None:
        await self._client.aclose()

    async def _page(self, name: str, url: str) -> list[Distribution]:
        try:
            if url.startswith("file:"):
                return await run_to_completion(in_thread(_local_page, name, url))
            async with self._get(url, {"Accept": _ACCEPT}) as response:
                if response.status_code in (404, 410):
                    return []
                content = await read_page_bytes(response)
            content_type = response.headers.get("content-type", "")
            reading = in_thread(read_page, name, str(response.url), content_type, content)
            files = await run_to_completion(reading)
        except (ValueError, OSError):
            raise Unreachable("the host's package index sent a page that cannot be read") from None
        # A remote page must not be able to link to the host's files.
        return [file for file in files if file.url.startswith(("http://", "https://"))]

    def _get(
        self, url: str, headers: dict[str, str]
    ) -> AbstractAsyncContextManager[httpx.Response]:
        return get(self._client, url, headers, lambda url: _login_in(url) or self._login_for(url))

    def _login_for(self, url: httpx.URL) -> httpx.Auth | None:
        """Return the login of the index with the same origin and the most similar path."""
        indexes = [index for index in self._logins if _origin(index) == _origin(url)]
        if not indexes:
            return self._netrc
        closest = max(indexes, key=lambda index: _shared_depth(index, url))
        return self._logins[closest]

    def _without_login(self, location: str) -> str:
        """Turn a path or a URL into a URL without a login. Its login is kept for later requests."""
        if "://" not in location and not location.startswith("file:"):
            return Path(location).expanduser().absolute().as_uri()
        url = httpx.URL(location)
        login = _login_in(url)
        if login is not None:
            self._logins[url] = login
            return str(url.copy_with(userinfo=b""))
        return location


def _login_in(url: httpx.URL) -> httpx.Auth | None:
    return httpx.BasicAuth(url.username, url.password) if url.userinfo else None


def _shared_depth(one: httpx.URL, other: httpx.URL) -> int:
    """Count the leading path segments that the two have in common."""
    depth = 0
    for segment, other_segment in zip(one.path.split("/"), other.path.split("/"), strict=False):
        if segment != other_segment:
            break
        depth += 1
    return depth


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _path_of(url: str) -> Path:
    return Path(urllib.request.url2pathname(httpx.URL(url).raw_path.decode()))


def _local_page(name: str, url: str) -> list[Distribution]:
    path = _path_of(url)
    page = path / "index.html" if path.is_dir() else path
    if page.is_file():
        return read_page(name, page.as_uri(), "text/html", page.read_bytes())
    files = sorted(path.iterdir()) if path.is_dir() else []
    return [Distribution(f.name, f.as_uri()) for f in files if belongs_to(name, f.name)]


@cache
def _default_index_url() -> str:
    """Ask pip in another process, because importing it would change how this one logs.

    `pip config` does not report defaults.
    """
    code = "from pip._internal.models.index import PyPI; print(PyPI.simple_url)"
    asked = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    if asked.returncode:
        raise Unreachable("the host's pip names no index. Set PIP_INDEX_URL on the host")
    return asked.stdout.strip()
