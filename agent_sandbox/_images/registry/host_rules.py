"""Finds whether Podman's settings say how an image must be pulled, which only skopeo can obey."""

import json
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agent_sandbox._images.registry.names import FullName

_SYSTEM_FOLDER = Path("/etc/containers")


def file_with_rule(name: FullName) -> Path | None:
    """Return a file that demands a signature of this image, or blocks it, or redirects it."""
    folders = (Path(os.path.expanduser("~/.config/containers")), _SYSTEM_FOLDER)
    scopes = _scopes(name)
    # The user's policy replaces the system's.
    policies = [folder / "policy.json" for folder in folders]
    policy = next(filter(os.path.exists, policies), None)
    if policy and _has_rule(policy, json.loads, _restricts, scopes):
        return policy
    files = [Path(path) for path in [os.environ.get("CONTAINERS_REGISTRIES_CONF")] if path]
    for folder in folders:
        files += [folder / "registries.conf", *sorted(folder.glob("registries.conf.d/*.conf"))]
    for file in filter(os.path.exists, files):
        if _has_rule(file, tomllib.loads, _configures, scopes):
            return file
    certificates = [folder / "certs.d" / name.registry for folder in folders]
    certificates.append(Path("/etc/docker/certs.d", name.registry))
    return next(filter(os.path.exists, certificates), None)


def _scopes(name: FullName) -> list[str]:
    """Each key under which a rule for this image may be, narrowest first."""
    version = f"@{name.digest}" if name.digest else f":{name.tag}"
    labels = name.registry.partition(":")[0].split(".")
    wildcards = [".".join(["*", *labels[start:]]) for start in range(1, len(labels))]
    return [name.scopes[0] + version, *name.scopes, *wildcards]


def _has_rule(
    file: Path,
    parse: Callable[[str], Any],
    applies: Callable[[Any, list[str]], bool],
    scopes: list[str],
) -> bool:
    try:
        return applies(parse(file.read_text()), scopes)
    except (AttributeError, LookupError, OSError, TypeError, ValueError):
        return True  # A file that cannot be understood may have any rule.


def _restricts(policy: Any, scopes: list[str]) -> bool:
    by_scope = policy.get("transports", {}).get("docker", {})
    matching = [by_scope[scope] for scope in (*scopes, "") if scope in by_scope]
    requirements = matching[0] if matching else policy["default"]
    return any(requirement["type"] != "insecureAcceptAnything" for requirement in requirements)


def _configures(settings: Any, scopes: list[str]) -> bool:
    named = [table.get("prefix") or table["location"] for table in settings.get("registry", ())]
    for kind in ("block", "insecure"):  # These are from the file's first format.
        named += settings.get("registries", {}).get(kind, {}).get("registries", ())
    return any(prefix.rstrip("/") in scopes for prefix in named)
