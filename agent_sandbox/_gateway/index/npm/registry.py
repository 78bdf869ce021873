"""The registries that the host's npm uses. Their addresses and credentials stay on the host."""

from base64 import b64decode
from collections.abc import AsyncGenerator, Generator

import httpx

from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._gateway.index import transport
from agent_sandbox._gateway.index.npm.pages import Page, read_page
from agent_sandbox._gateway.index.npm.settings import npm_settings

_ACCEPT = {"Accept": "application/vnd.npm.install-v1+json, application/json;q=0.8"}
_SCHEMES = {"_authToken": "Bearer", "_auth": "Basic"}


class Registry:
    """Creating one blocks."""

    def __init__(self) -> None:
        self._settings = npm_settings()
        proxy = self._settings.get("https-proxy") or self._settings.get("proxy", "")
        try:
            self._client = transport.index_client(
                {"cert": self._settings.get("cafile", ""), "proxy": proxy}
            )
        except OSError:
            raise Unreachable("the `cafile` of the host's npm cannot be read") from None

    async def page_of(self, name: str) -> Page | None:
        scope = name.partition("/")[0]
        registry = self._settings.get(f"{scope}:registry", self._settings["registry"])
        url = f"{registry.rstrip('/')}/{name.replace('/', '%2f')}"
        async with transport.get(self._client, url, _ACCEPT, self._login_for) as response:
            if response.status_code in (404, 410):
                return None
            content = await transport.read_page_bytes(response)
        try:
            return await run_to_completion(in_thread(read_page, name, str(response.url), content))
        except ValueError:
            raise Unreachable("the host's registry sent a page that cannot be read") from None

    async def content_of(self, url: str) -> AsyncGenerator[bytes]:
        async with transport.get(self._client, url, transport.RAW, self._login_for) as response:
            transport.check_status(response)
            async for data in response.aiter_raw():
                yield data

    async def close(self) -> None:
        await self._client.aclose()

    def _login_for(self, url: httpx.URL) -> httpx.Auth | None:
        """As in npm, it is the one for the longest start of the address."""
        if url.userinfo:
            return httpx.BasicAuth(url.username, url.password)
        prefix = f"//{url.netloc.decode()}{url.path}"
        while len(prefix) > len("//"):
            if login := self._login_at(f"{prefix}/") or self._login_at(prefix):
                return login
            prefix = prefix.rpartition("/")[0]
        registry = httpx.URL(self._settings["registry"])
        if registry.userinfo and (registry.scheme, registry.netloc) == (url.scheme, url.netloc):
            return httpx.BasicAuth(registry.username, registry.password)
        return None

    def _login_at(self, prefix: str) -> httpx.Auth | None:
        for name, scheme in _SCHEMES.items():
            if value := self._settings.get(f"{prefix}:{name}"):
                return _Header(f"{scheme} {value}")
        if password := self._settings.get(f"{prefix}:_password"):
            try:
                return httpx.BasicAuth(self._settings[f"{prefix}:username"], b64decode(password))
            except (KeyError, ValueError):
                raise Unreachable("the host's npm has a `_password` that it cannot use") from None
        return None


class _Header(httpx.Auth):
    def __init__(self, value: str) -> None:
        self._value = value

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response]:
        request.headers["Authorization"] = self._value
        yield request
