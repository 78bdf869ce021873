"""Fetches an image's parts by the OCI distribution API. The caller checks them by their digests."""

import base64
import json
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import httpx

from agent_sandbox._images.oci import MAX_JSON_BYTES
from agent_sandbox._images.origins import OciReference
from agent_sandbox._images.registry.logins import find_login
from agent_sandbox._images.registry.names import FullName
from agent_sandbox._images.unpacking import SizeBudget
from agent_sandbox._outbound.client import new_client, read_with_retries
from agent_sandbox._provision.tools import ToolFailed

_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_TIMEOUT = httpx.Timeout(60, connect=5)
_PULL_SECONDS = 3600
_MAX_ERROR_BYTES = 300


@contextmanager
def connect(origin: OciReference) -> Iterator["RegistryClient"]:
    """Give a client for one image. Every fault of the registry's is raised as ToolFailed."""
    name = FullName.of(origin)
    try:
        with new_client(_TIMEOUT, _loopback_hosts(name) if origin.on_loopback else ()) as http:
            is_plain = origin.on_loopback and _speaks_plain_http(http, name)
            yield RegistryClient(http, name, "http" if is_plain else "https")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ToolFailed(f"{name.server} cannot be reached ({error}).") from None


def _loopback_hosts(name: FullName) -> set[str]:
    """For a registry on loopback, the hosts that need neither a proxy nor TLS."""
    return {name.server.partition(":")[0], "localhost", "127.0.0.1"}


def _speaks_plain_http(http: httpx.Client, name: FullName) -> bool:
    try:
        with http.stream("GET", f"http://{name.server}/v2/") as response:
            return response.status_code != httpx.codes.BAD_REQUEST
    except httpx.TransportError:
        return False


class RegistryClient:
    def __init__(self, http: httpx.Client, name: FullName, scheme: str) -> None:
        self._http = http
        self._name = name
        self._url = httpx.URL(f"{scheme}://{name.server}/v2/{name.path}/")
        self._deadline = time.monotonic() + _PULL_SECONDS
        # The size limits count the bytes that arrive, so those must not be compressed again.
        self._http.headers["Accept-Encoding"] = "identity"
        self._http.event_hooks["request"].append(self._refuse_plain_http)
        self._is_fetching_blob = False
        self._headers = {"Accept": ", ".join(_MANIFEST_TYPES)}

    def manifest(self, digest: str) -> bytes:
        """Return the manifest or index with this digest, or else the one that the tag names."""
        with closing(self._get(f"manifests/{digest or self._name.tag}")) as response:
            return self._read(response, MAX_JSON_BYTES)

    def save_parts(self, manifest_digest: str, digests: list[str], into: Path) -> None:
        """Save each part under the hexadecimal form of its digest."""
        saved_bytes = 0
        for digest in dict.fromkeys(digests):
            path = into / digest.removeprefix("sha256:")
            budget = SizeBudget()
            budget.spend(saved_bytes)
            self._save(digest, path, budget)
            saved_bytes += path.stat().st_size

    def _save(self, digest: str, path: Path, budget: SizeBudget) -> None:
        def write(response: httpx.Response) -> None:
            with path.open("wb") as file:
                for chunk in self._chunks(response):
                    budget.check(file.tell() + len(chunk))
                    file.write(chunk)

        read_with_retries(lambda: self._get(f"blobs/{digest}"), write)

    def _get(self, path: str) -> httpx.Response:
        url = self._url.join(f"./{path}")
        response = self._send("GET", url, headers=self._headers)
        # A token lasts minutes, so any request may need a new one. A server that the registry
        # redirects to gets no login.
        if response.status_code == httpx.codes.UNAUTHORIZED and response.url.netloc == url.netloc:
            response.close()
            self._log_in(response.headers.get("WWW-Authenticate", ""))
            response = self._send("GET", url, headers=self._headers)
        return self._checked(response)

    def _log_in(self, challenge: str) -> None:
        login = find_login(self._name)
        basic = {}
        if login is not None:
            secret = base64.b64encode(f"{login.user}:{login.password}".encode()).decode()
            basic = {"Authorization": f"Basic {secret}"}
        if not challenge.lower().startswith("bearer "):
            self._headers |= basic
            return
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = httpx.URL(fields.get("realm", ""))
        wanted = {"scope": f"repository:{self._name.path}:pull"}
        if "service" in fields:
            wanted["service"] = fields["service"]
        if login is not None and login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            response = self._send("POST", realm, data=wanted | grant | {"client_id": "containers"})
        else:
            response = self._send("GET", realm.copy_merge_params(wanted), headers=basic)
        self._headers["Authorization"] = f"Bearer {self._token_in(response)}"

    def _token_in(self, response: httpx.Response) -> str:
        with closing(self._checked(response)):
            body = self._read(response, MAX_JSON_BYTES)
        try:
            answer = json.loads(body)
            token = answer.get("token") or answer["access_token"]
        except (AttributeError, KeyError, RecursionError, ValueError):
            token = None
        if not isinstance(token, str) or not re.fullmatch("[!-~]+", token):
            raise ToolFailed(f"{response.url.host} answered with no token.")
        return token

    def _send(self, method: str, url: httpx.URL, **options: Any) -> httpx.Response:
        self._is_fetching_blob = str(url).startswith(f"{self._url}blobs/")
        return self._http.send(self._http.build_request(method, url, **options), stream=True)

    def _refuse_plain_http(self, request: httpx.Request) -> None:
        """Only TLS protects a login, and the meaning of a tag. A blob has its digest."""
        is_local = self._url.scheme == "http" and request.url.host in _loopback_hosts(self._name)
        is_public_blob = self._is_fetching_blob and "Authorization" not in request.headers
        if request.url.scheme != "https" and not is_local and not is_public_blob:
            raise ToolFailed(f"{self._name.server} points to an address that has no TLS.")

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.status_code == httpx.codes.OK:
            return response
        with closing(response):
            said = self._read(response, _MAX_ERROR_BYTES).decode(errors="replace").strip()
        raise ToolFailed(f"{response.url.host} answered {response.status_code}: {said!r}")

    def _read(self, response: httpx.Response, limit: int) -> bytes:
        body = bytearray()
        for chunk in self._chunks(response):
            body += chunk
            if len(body) >= limit:
                break
        return bytes(body[:limit])

    def _chunks(self, response: httpx.Response) -> Iterator[bytes]:
        for chunk in response.iter_raw():
            if time.monotonic() > self._deadline:
                raise ToolFailed(f"{self._name.server} did not finish in {_PULL_SECONDS} s.")
            yield chunk
