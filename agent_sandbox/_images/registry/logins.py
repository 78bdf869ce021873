"""Finds the login that `docker login` or `podman login` stored for a registry."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from agent_sandbox._cache.cache import logger
from agent_sandbox._images.registry.names import FullName


@dataclass(frozen=True)
class Login:
    """A user and a password, or else a token that the registry exchanges for access."""

    user: str
    password: str = field(repr=False)
    identity_token: str = field(repr=False)


def find_login(name: FullName) -> Login | None:
    from docker import auth
    from docker.errors import DockerException

    for file in filter(os.path.isfile, _files()):
        try:
            stored = auth.load_config(str(file))
            # Podman can keep a login for one namespace, which must serve no other.
            narrow = [stored.auths[scope] for scope in name.scopes[:-1] if scope in stored.auths]
            for scope in [key for key in stored.auths if "/" in key and "://" not in key]:
                del stored.auths[scope]
            found = narrow[0] if narrow else stored.resolve_authconfig(name.registry)
        except (DockerException, AttributeError, KeyError, OSError, ValueError) as error:
            # Most images need no login. The error's own text might quote a password.
            logger.warning("The logins in %s cannot be read (%s).", file, type(error).__name__)
            continue
        fields = {key.lower(): value or "" for key, value in (found or {}).items()}
        values = [fields.get(key, "") for key in ("username", "password", "identitytoken")]
        if any(values):
            return Login(*values)
    return None


def _files() -> list[Path]:
    home = Path(os.path.expanduser("~"))
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    podman = f"{runtime}/containers" if runtime else f"/run/containers/{os.getuid()}"
    return [
        Path(os.environ.get("REGISTRY_AUTH_FILE") or f"{podman}/auth.json"),
        Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "containers/auth.json"),
        Path(os.environ.get("DOCKER_CONFIG") or home / ".docker", "config.json"),
    ]
