"""Reaches the host's indexes with pip's proxy, certificates and trusted hosts."""

import ssl

import httpx
from socksio import SOCKSError

from agent_sandbox._gateway import trust
from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._outbound.client import httpx_proxy, proxy_for_url
from agent_sandbox._outbound.proxies import Proxy, UnusableProxy, parse_proxy


def index_client(pip: dict[str, str], timeout: float) -> httpx.AsyncClient:
    """This blocks, to read certificates."""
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
        timeout=timeout,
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
