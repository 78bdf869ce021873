"""The HTTP client for the library's own downloads. Import it late, since httpx loads slowly."""

import ssl
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress

import httpx
from socksio import SOCKSError

from agent_sandbox._outbound.certificates import UnreadableCertificates, download_context
from agent_sandbox._outbound.proxies import Proxy, UnusableProxy, configured_proxy

RETRY_PAUSES = (0.25, 1.0)
"""The seconds to wait before each further try."""
_PASSING_ERRORS = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class UntrustedServer(httpx.TransportError):
    """The server's certificate was refused, as it would be again."""


def new_client(timeout: float | httpx.Timeout, local_hosts: Iterable[str] = ()) -> httpx.Client:
    """Return a client that follows redirects, and uses the host's proxy and certificates.

    It repeats a GET or a HEAD after a passing fault, until the body begins. A wrong setting of the
    host's is raised by a request, as an `httpx.HTTPError` that names it. Close the client.

    It reaches `local_hosts` directly, tries them once, and accepts any certificate from them.
    """
    # httpx's own reading of the environment fails on any proxy that it does not know, even one
    # that this request would not use.
    return httpx.Client(
        transport=_Transport(),
        mounts={f"all://{host}": httpx.HTTPTransport(verify=False) for host in local_hosts},
        timeout=timeout,
        follow_redirects=True,
        trust_env=False,
        event_hooks={"response": [_drop_body_of_redirect]},
    )


def read_with_retries(
    send: Callable[[], httpx.Response], read: Callable[[httpx.Response], None]
) -> None:
    """Send a request again if its body breaks off. The client retries all that comes before it."""
    for pause in RETRY_PAUSES:
        with closing(send()) as response, suppress(*_PASSING_ERRORS):
            return read(response)
        time.sleep(pause)
    with closing(send()) as response:
        return read(response)


def httpx_proxy(proxy: Proxy | None, context: ssl.SSLContext) -> httpx.Proxy | None:
    if proxy is None:
        return None
    url = httpx.URL(scheme=proxy.kind, host=proxy.host, port=proxy.port)
    own_context = context if proxy.kind == "https" else None
    return httpx.Proxy(url, auth=proxy.login, ssl_context=own_context)


def proxy_for_url(url: httpx.URL) -> Proxy | None:
    return configured_proxy(url.scheme, url.netloc.decode())


def _drop_body_of_redirect(response: httpx.Response) -> None:
    """httpx would read all of it into memory, and a server can make it endless."""
    if response.has_redirect_location:
        assert isinstance(response.stream, httpx.SyncByteStream)
        response.stream.close()
        response.stream = httpx.ByteStream(b"")


class _Transport(httpx.BaseTransport):
    """Sends each request through its proxy, and repeats a GET or a HEAD after a passing fault."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._routes: dict[Proxy | None, httpx.HTTPTransport] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        for pause in RETRY_PAUSES if request.method in ("GET", "HEAD") else ():
            try:
                response = self._send(request)
            except _PASSING_ERRORS:
                pass
            else:
                if response.status_code not in _PASSING_STATUSES:
                    return response
                response.close()
            time.sleep(pause)
        return self._send(request)

    def close(self) -> None:
        for route in self._routes.values():
            route.close()

    def _send(self, request: httpx.Request) -> httpx.Response:
        try:
            proxy = proxy_for_url(request.url)
            route = self._route_through(proxy)
        except (UnusableProxy, UnreadableCertificates) as error:
            raise httpx.TransportError(str(error)) from None
        try:
            return route.handle_request(request)
        except UnicodeError:
            raise httpx.TransportError(f"{request.url.host!r:.100} is not a host's name") from None
        except SOCKSError:
            raise httpx.ProxyError("the host's proxy does not speak SOCKS5") from None
        except httpx.ConnectError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise UntrustedServer(
                    f"its certificate is not trusted: {error}. Behind a proxy that inspects TLS, "
                    "set SSL_CERT_FILE to a bundle that has the proxy's authority"
                ) from None
            if proxy is None:
                raise
            raise httpx.ConnectError(f"{error}, by the proxy {proxy.host}:{proxy.port}") from None

    def _route_through(self, proxy: Proxy | None) -> httpx.HTTPTransport:
        with self._lock:
            if proxy not in self._routes:
                context = download_context()
                through = httpx_proxy(proxy, context)
                self._routes[proxy] = httpx.HTTPTransport(verify=context, proxy=through)
            return self._routes[proxy]
