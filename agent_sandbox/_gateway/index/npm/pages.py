"""Reads a registry's page of one package, and writes the page that the guest gets."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urljoin

from agent_sandbox._policy.installs import is_name
from agent_sandbox._protocol.messages import INDEX_ADDRESSES

_DEPENDENCY_FIELDS = ("dependencies", "optionalDependencies", "peerDependencies")
# What an installer needs. The other fields may tell of the host's registry.
_VERSION_FIELDS = (
    *_DEPENDENCY_FIELDS,
    "name",
    "version",
    "bin",
    "bundleDependencies",
    "cpu",
    "deprecated",
    "description",
    "directories",
    "engines",
    "hasInstallScript",
    "libc",
    "license",
    "os",
    "peerDependenciesMeta",
    "_hasShrinkwrap",
)
_ALIAS = re.compile(r"npm:(@?[^@]+)")


@dataclass(frozen=True)
class Page:
    """One package.

    Attributes:
        text: The page for the guest.
        files: The registry's address of each file, by the name that the guest knows it by.
        dependencies: What any version depends on.
        latest_dependencies: What the latest version depends on.
    """

    text: str
    files: dict[str, str]
    dependencies: frozenset[str]
    latest_dependencies: frozenset[str]


def read_page(name: str, url: str, content: bytes) -> Page:
    """Raises ValueError if it is no such page. This blocks."""
    try:
        return _page(name, url, json.loads(content))
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise ValueError from None


def _page(name: str, url: str, document: dict[str, Any]) -> Page:
    files = {}
    versions = {}
    for version, fields in document.get("versions", {}).items():
        filename = f"{name.rpartition('/')[2]}-{version}.tgz"
        files[filename] = urljoin(url, fields["dist"]["tarball"])
        dist = {
            key: fields["dist"][key] for key in ("integrity", "shasum") if key in fields["dist"]
        }
        dist["tarball"] = f"http://{INDEX_ADDRESSES['npm']}/{name}/-/{filename}"
        versions[version] = {key: fields[key] for key in _VERSION_FIELDS if key in fields}
        versions[version]["dist"] = dist
    tags = document.get("dist-tags", {})
    return Page(
        text=json.dumps({"name": name, "dist-tags": tags, "versions": versions}),
        files=files,
        dependencies=frozenset().union(*map(_dependencies_of, versions.values())),
        latest_dependencies=frozenset(_dependencies_of(versions.get(tags.get("latest"), {}))),
    )


def _dependencies_of(version: dict[str, Any]) -> Iterator[str]:
    for field in _DEPENDENCY_FIELDS:
        # Some very old versions have a list there.
        ranges = version.get(field)
        for name, wanted in ranges.items() if isinstance(ranges, dict) else ():
            alias = _ALIAS.match(str(wanted))
            dependency = alias[1] if alias else name
            if is_name("npm", dependency):
                yield dependency
