"""Requests to the API server, as plain JSON. The official client brings credentials and TLS."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from urllib.parse import urlencode
from weakref import WeakSet

import aiohttp
from kubernetes.aio.client.rest import RESTClientObject

from agent_sandbox._backends.kubernetes.credentials import NoCredentials, authorization, new_client
from agent_sandbox._backends.kubernetes.resources import PODS, Json
from agent_sandbox._bridge import after_fork

_REQUEST_SECONDS = 20
_MAX_MESSAGE_LENGTH = 1000
_EXEC_PROTOCOL = "v4.channel.k8s.io"
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)


class ApiError(Exception):
    """`status` is the HTTP status, or None if the server did not answer."""

    def __init__(self, status: int | None, message: str, reason: str = "") -> None:
        super().__init__(message[:_MAX_MESSAGE_LENGTH])
        self.status = status
        self.reason = reason

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status in (409, 429) or self.status >= 500


class Api:
    """Use it on one event loop."""

    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        self._client: RESTClientObject | None = None
        self._execs: dict[RESTClientObject, WeakSet[aiohttp.ClientWebSocketResponse]] = {}
        """Each client's exec streams. A client that was replaced is kept while one is open."""
        self._loading = asyncio.Lock()
        self._clock_offset = timedelta()

    def now(self) -> datetime:
        """The time by the cluster's clock, which may differ from this host's."""
        return datetime.now(UTC) + self._clock_offset

    async def request(
        self, method: str, path: str, body: Json | None = None, **query: str | int
    ) -> Json:
        client = await self._current_client()
        try:
            return await self._request(client, method, path, body, query)
        except ApiError as error:
            if error.status != 401:
                raise
        # Tokens and certificates expire, and loading the kubeconfig again gets new ones.
        client = await self._current_client(expired=client)
        return await self._request(client, method, path, body, query)

    async def find(self, path: str) -> Json | None:
        try:
            return await self.request("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def open_exec(
        self, namespace: str, pod: str, container: str, command: Sequence[str]
    ) -> aiohttp.ClientWebSocketResponse:
        """Call this after a request, which has made the session and renewed the credentials."""
        client = await self._current_client()
        query = {"container": container, "command": command, "stdin": "true", "stdout": "true"}
        path = f"{PODS.path(namespace, pod)}/exec?{urlencode(query, doseq=True)}"
        if client.pool_manager is None:
            raise ApiError(401, "the credentials were being renewed")
        try:
            async with asyncio.timeout(3 * _REQUEST_SECONDS):
                socket = await client.pool_manager.ws_connect(
                    client.configuration.host + path,
                    protocols=[_EXEC_PROTOCOL],
                    headers=await authorization(client),
                    server_hostname=client.configuration.tls_server_name,
                    proxy=client.proxy,
                    proxy_headers=client.proxy_headers,
                )
        except aiohttp.WSServerHandshakeError as error:
            raise ApiError(error.status, f"an exec was answered with HTTP {error.status}") from None
        except _NETWORK_ERRORS as error:
            raise _no_answer(client, error) from None
        self._execs.setdefault(client, WeakSet()).add(socket)
        return socket

    async def close(self) -> None:
        for client in self._execs:
            await client.close()

    async def _request(
        self,
        client: RESTClientObject,
        method: str,
        path: str,
        body: Json | None,
        query: Mapping[str, str | int],
    ) -> Json:
        url = client.configuration.host + path + (f"?{urlencode(query)}" if query else "")
        headers = await authorization(client)
        if method == "PATCH":
            headers["Content-Type"] = "application/merge-patch+json"
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                response = await client.request(method, url, headers, body)  # type: ignore[no-untyped-call]
                content = await response.read()
        except _NETWORK_ERRORS as error:
            raise _no_answer(client, error) from None
        if date := response.headers.get("Date"):
            self._clock_offset = parsedate_to_datetime(date) - datetime.now(UTC)
        try:
            answer: Json = json.loads(content)
        except ValueError:
            raise ApiError(response.status, f"HTTP {response.status}: {content!r}") from None
        if response.status >= 300:
            message = answer.get("message") or f"HTTP {response.status}"
            raise ApiError(response.status, message, answer.get("reason", ""))
        return answer

    async def _current_client(self, expired: RESTClientObject | None = None) -> RESTClientObject:
        async with self._loading:
            if self._client is None or self._client is expired:
                await self._close_unused_clients()
                try:
                    self._client = await new_client(self._kubeconfig, self._context)
                except NoCredentials as error:
                    raise ApiError(401, str(error)) from None
                self._execs[self._client] = WeakSet()
            return self._client

    async def _close_unused_clients(self) -> None:
        for client, execs in list(self._execs.items()):
            if client is not self._client and all(each.closed for each in execs):
                del self._execs[client]
                await client.close()


def _no_answer(client: RESTClientObject, error: Exception) -> ApiError:
    cause = str(error) or "no answer in time"
    return ApiError(None, f"the API server at {client.configuration.host} is out of reach: {cause}")


_apis: dict[tuple[str | None, str | None], Api] = {}
# A forked child must not close the connections of its parent, even by collecting them.
_inherited: list[Api] = []


def _forget_apis() -> None:
    _inherited.extend(_apis.values())
    _apis.clear()


after_fork(_forget_apis)


def shared_api(kubeconfig: str | None, context: str | None) -> Api:
    """For the core loop."""
    if (kubeconfig, context) not in _apis:
        _apis[kubeconfig, context] = Api(kubeconfig, context)
    return _apis[kubeconfig, context]
