"""Makes the official client from a kubeconfig, or from the token of the pod that we run in."""

import asyncio
import os
import urllib.request
from urllib.parse import urlsplit

import yaml
from kubernetes.aio import config
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from kubernetes.aio.config import kube_config

from agent_sandbox._bridge import after_fork

_DEFAULT_KUBECONFIG = "~/.kube/config"
_LOAD_SECONDS = 60


class NoCredentials(Exception):
    """The message names the source, and what was wrong with it."""


async def new_client(kubeconfig: str | None, context: str | None) -> RESTClientObject:
    paths = kubeconfig or os.path.expanduser(_DEFAULT_KUBECONFIG)
    has_kubeconfig = bool(kubeconfig or context or os.path.exists(paths))
    configuration = Configuration()
    try:
        if has_kubeconfig:
            await _load_kubeconfig(paths, context, configuration)
        else:
            config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        return _client_for(configuration)
    except Exception as error:  # A broken file fails in the client with any kind of error.
        source = paths if has_kubeconfig else f"{paths}, nor from a pod's own token"
        cause = str(error) or "its credential plugin did not answer"
        raise NoCredentials(f"it has no credentials from {source} ({cause})") from None


async def authorization(client: RESTClientObject) -> dict[str, str]:
    """A token's file usually ends with a newline."""
    credentials = (await client.configuration.auth_settings()).values()
    return {each["key"]: each["value"].strip() for each in credentials if each["value"]}


async def _load_kubeconfig(paths: str, context: str | None, into: Configuration) -> None:
    async with asyncio.timeout(_LOAD_SECONDS):
        await config.load_kube_config(paths, context or _current_context(paths), into)  # type: ignore[no-untyped-call]
    # The client only logs a plugin's failure, and would go on as an anonymous user.
    if into.host.startswith("https:") and not (into.api_key or into.cert_file):
        raise ValueError("its user has no token or certificate, or its credential plugin failed")


def _current_context(paths: str) -> str:
    """Of several files, kubectl believes the first, and the client would believe the last."""
    for path in filter(os.path.isfile, paths.split(os.pathsep)):
        # An error in a stream does not quote its line, which may hold a token.
        with open(path, "rb") as file:
            settings = yaml.safe_load(file) or {}
        if context := settings.get("current-context"):
            return str(context)
    raise ValueError("it is missing, or has no current-context")


def _client_for(configuration: Configuration) -> RESTClientObject:
    # Each exec stream keeps a connection, so their number has no bound here.
    configuration.connection_pool_maxsize = 0
    # With the environment, aiohttp would also take a login from ~/.netrc.
    configuration.client_session_kwargs = {"trust_env": False}
    server = urlsplit(configuration.host)
    if configuration.proxy is None and not urllib.request.proxy_bypass(server.netloc):
        configuration.proxy = urllib.request.getproxies().get(server.scheme)
    return RESTClientObject(configuration)


def _forget_temporary_files() -> None:
    """The client writes certificates to files, and a child's exit would delete its parent's."""
    kube_config._temp_files.clear()


after_fork(_forget_temporary_files)
