"""Requests to the API server, as plain JSON. The official client brings credentials and TLS."""

import asyncio
import json
import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from urllib.parse import urlencode

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject

from agent_sandbox._backends.kubernetes.resources import PODS, Json
from agent_sandbox._backends.kubernetes.settings import CONTEXT_VARIABLE
from agent_sandbox._bridge import after_fork
from agent_sandbox._errors import BackendUnavailableError

_REQUEST_SECONDS = 20
_MAX_MESSAGE_LENGTH = 1000
_EXEC_PROTOCOL = "v4.channel.k8s.io"
_DEFAULT_KUBECONFIG = "~/.kube/config"
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)


class ApiError(Exception):
    """`status` is the HTTP status, or None if the server did not answer."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message[:_MAX_MESSAGE_LENGTH])
        self.status = status

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status == 429 or self.status >= 500


class Api:
    """Use it on one event loop."""

    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        self._client: RESTClientObject | None = None
        self._loading = asyncio.Lock()
        self._clock_offset = timedelta()

    def now(self) -> datetime:
        """The time by the cluster's clock, which may differ from this host's."""
        return datetime.now(UTC) + self._clock_offset

    async def request(
        self, method: str, path: str, body: Json | None = None, **query: str | int
    ) -> Json:
        try:
            return await self._request(method, path, body, query)
        except ApiError as error:
            if error.status != 401:
                raise
        # A token from a credential plugin expires, and loading the kubeconfig gets a new one.
        await self._renew_credentials()
        return await self._request(method, path, body, query)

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
        client = await self._loaded_client()
        query = {"container": container, "command": command, "stdin": "true", "stdout": "true"}
        path = f"{PODS.path(namespace, pod)}/exec?{urlencode(query, doseq=True)}"
        assert client.pool_manager is not None
        try:
            async with asyncio.timeout(3 * _REQUEST_SECONDS):
                return await client.pool_manager.ws_connect(
                    client.configuration.host + path,
                    protocols=[_EXEC_PROTOCOL],
                    headers=await _authorization(client),
                    server_hostname=client.configuration.tls_server_name,
                    proxy=client.proxy,
                    proxy_headers=client.proxy_headers,
                )
        except aiohttp.WSServerHandshakeError as error:
            raise ApiError(error.status, f"an exec was answered with HTTP {error.status}") from None
        except _NETWORK_ERRORS as error:
            raise _no_answer(client, error) from None

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()

    async def _request(
        self, method: str, path: str, body: Json | None, query: Mapping[str, str | int]
    ) -> Json:
        client = await self._loaded_client()
        url = client.configuration.host + path + (f"?{urlencode(query)}" if query else "")
        headers = await _authorization(client)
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
            raise ApiError(response.status, answer.get("message") or f"HTTP {response.status}")
        return answer

    async def _loaded_client(self) -> RESTClientObject:
        async with self._loading:
            if self._client is None:
                self._client = await self._new_client()
            return self._client

    async def _renew_credentials(self) -> None:
        """The session stays, since the open exec streams are in it."""
        client = await self._loaded_client()
        client.configuration = (await self._new_client()).configuration

    async def _new_client(self) -> RESTClientObject:
        # Each exec stream keeps a connection, so their number has no bound here.
        configuration = Configuration()
        configuration.connection_pool_maxsize = 0
        kubeconfig = self._kubeconfig or os.path.expanduser(_DEFAULT_KUBECONFIG)
        has_kubeconfig = self._kubeconfig or self._context or os.path.exists(kubeconfig)
        try:
            if has_kubeconfig:
                await config.load_kube_config(kubeconfig, self._context, configuration)  # type: ignore[no-untyped-call]
            else:
                config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
            return RESTClientObject(configuration)
        except Exception as error:  # A broken file fails in the client with any kind of error.
            source = kubeconfig if has_kubeconfig else f"{kubeconfig}, nor from a pod's own token"
            raise BackendUnavailableError(
                f"it has no credentials from {source} ({error}). Check KUBECONFIG and "
                f"{CONTEXT_VARIABLE}, or run in a pod that has a service account."
            ) from None


async def _authorization(client: RESTClientObject) -> dict[str, str]:
    credentials = await client.configuration.auth_settings()
    return {each["key"]: each["value"] for each in credentials.values() if each["value"]}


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
