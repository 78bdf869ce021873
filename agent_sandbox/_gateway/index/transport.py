"""Reaches the host's indexes with its installers' proxies, certificates and trusted hosts."""

import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar

import httpx
from socksio import SOCKSError

from agent_sandbox._gateway import trust
from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._outbound.client import httpx_proxy, proxy_for_url
from agent_sandbox._outbound.proxies import Proxy, UnusableProxy, parse_proxy

RAW = {"Accept-Encoding": "identity"}
_MAX_PAGE_BYTES = 64 * 1024 * 1024
_TIMEOUT_SECONDS = 60

# httpx logs each URL, and an index's may hold a token. This is set in the gateway's own tasks.
_in_index_request = ContextVar("agent_sandbox.index", default=False)
logging.getLogger("httpx").addFilter(lambda _: not _in_index_request.get())


@asynccontextmanager
async def get(
    client: httpx.AsyncClient,
    url: str,
    headers: dict[str, str],
    login_for: Callable[[httpx.URL], httpx.Auth | None],
) -> AsyncIterator[httpx.Response]:
    _in_index_request.set(True)
    try:
        target = httpx.URL(url)
        login = login_for(target)
        target = target.copy_with(userinfo=b"")
        async with client.stream("GET", target, headers=headers, auth=login) as response:
            yield response
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Unreachable(f"the host's package index failed ({type(error).__name__})") from None


def check_status(response: httpx.Response) -> None:
    if response.status_code != 200:
        raise Unreachable(f"the host's package index answered {response.status_code}")


async def read_page_bytes(response: httpx.Response) -> bytes:
    check_status(response)
    content = bytearray()
    async for data in response.aiter_bytes():
        content += data
        if len(content) > _MAX_PAGE_BYTES:
            raise Unreachable(f"its index page is over {_MAX_PAGE_BYTES} bytes")
    return bytes(content)


def index_client(pip: dict[str, str]) -> httpx.AsyncClient:
    """The settings go by pip's names for them. This blocks, to read certificates."""
    context = trust.verifying_context()
    if pip.get("cert") or pip.get("client-cert"):
        context = ssl.create_default_context(cafile=pip.get("cert") or None)
        # Python 3.13 sets this, and then refuses the certificates of many a TLS proxy.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if pip.get("client-cert"):
            context.load_cert_chain(pip["client-cert"])
    proxy = pip.get("proxy")
    unverified = _Transport(context, proxy, verify=False)
    return httpx.AsyncClient(
        transport=_Transport(context, proxy, verify=True),
        mounts={f"https://{host}": unverified for host in pip.get("trusted-host", "").split()},
        trust_env=False,
        follow_redirects=True,
        timeout=_TIMEOUT_SECONDS,
    )


class _Transport(httpx.AsyncBaseTransport):
    """Chooses the proxy for each request, so that a setting which does not apply cannot fail."""

    def __init__(self, context: ssl.SSLContext, pips_proxy: str | None, *, verify: bool) -> None:
        self._context = context
        self._pips_proxy = pips_proxy
        self._verify = verify
        self._routes: dict[Proxy | None, httpx.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await self._route_to(request.url).handle_async_request(request)
        except UnusableProxy as error:
            raise Unreachable(str(error)) from None
        except SOCKSError:
            raise Unreachable("the host's proxy does not speak SOCKS5") from None

    async def aclose(self) -> None:
        while self._routes:
            _, route = self._routes.popitem()
            await route.aclose()

    def _route_to(self, url: httpx.URL) -> httpx.AsyncHTTPTransport:
        if self._pips_proxy:
            proxy: Proxy | None = parse_proxy(self._pips_proxy, "pip's `proxy`")
        else:
            proxy = proxy_for_url(url)
        if proxy not in self._routes:
            self._routes[proxy] = httpx.AsyncHTTPTransport(
                verify=self._context if self._verify else False,
                proxy=httpx_proxy(proxy, self._context),
            )
        return self._routes[proxy]
