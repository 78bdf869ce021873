"""Firecracker's HTTP API. Only what both 1.12 and 1.16 have may be used."""

import ssl

import httpx

from agent_sandbox._backends.base import MachineFailed

# There is no TLS on a Unix socket, but httpx would load certificates anew for each machine.
_UNUSED_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Api:
    def __init__(self, socket_path: str) -> None:
        self._transport = httpx.AsyncHTTPTransport(uds=socket_path, verify=_UNUSED_TLS)

    async def call(self, method: str, path: str, **body: object) -> None:
        request = httpx.Request(method, f"http://localhost{path}", json=body)
        try:
            response = await self._transport.handle_async_request(request)
            try:
                if response.status_code != httpx.codes.NO_CONTENT:
                    said = await anext(response.aiter_raw(), b"")
                    raise MachineFailed(f"{method} {path}: {said[:1000].decode(errors='replace')}")
            finally:
                await response.aclose()
        except httpx.HTTPError as error:
            raise MachineFailed(f"{method} {path}: {error!r}") from None
