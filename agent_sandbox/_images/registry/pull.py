"""Pulls an OCI image, checking each manifest against its digest before anything in it is used."""

import json
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

from agent_sandbox import _settings
from agent_sandbox._cache.cache import cached, digest, progress
from agent_sandbox._errors import ImageError
from agent_sandbox._images import oci
from agent_sandbox._images.origins import OciReference
from agent_sandbox._images.registry.host_rules import file_with_rule
from agent_sandbox._images.registry.names import FullName
from agent_sandbox._images.registry.skopeo import Skopeo
from agent_sandbox._images.runtime import recipes_digest
from agent_sandbox._images.unpacking import SizeBudget, reporting_read_errors
from agent_sandbox._provision.tools import ToolFailed


class _Source(Protocol):
    def manifest(self, digest: str) -> bytes:
        """Return the manifest or index with this digest, or else the one that the tag names."""

    def save_parts(self, manifest_digest: str, digests: list[str], into: Path) -> None:
        """Save each of a manifest's parts under the hexadecimal form of its digest."""


def registry_base(origin: OciReference) -> Path:
    """Return the cache entry of an image from a registry, pulling it if necessary."""

    def build(entry: Path) -> None:
        download = entry / "download"
        download.mkdir()
        with oci.reporting_bad_json():
            manifest = _pull(origin, download)
            open_file = oci.folder_opener(download)
            oci.unpack(oci.contents_of(manifest, open_file, ""), open_file, entry)
        shutil.rmtree(download)

    recipe = recipes_digest("registry/pull", "oci", "unpacking")
    return cached("bases", digest(recipe, origin.text, oci.architecture()), build)


def _pull(origin: OciReference, into: Path) -> Any:
    if not (_settings.downloads_allowed() or origin.on_loopback):
        raise ImageError(
            "AGENT_SANDBOX_DOWNLOADS=0 forbids pulling it. Give the path of an archive instead."
        )
    progress(f"Pulling {origin}")
    try:
        with _source_of(origin) as source:
            manifest, pinned = _read_manifest(source, origin.digest)
            for _ in range(oci.MAX_INDEX_DEPTH):
                if "manifests" in manifest:
                    variant = oci.valid_digest(oci.for_this_host(manifest))
                    manifest, pinned = _read_manifest(source, variant)
            source.save_parts(pinned, _parts_of(manifest), into)
    except ToolFailed as error:
        raise ImageError(
            "it cannot be pulled. Check the name, and log in with `docker login` or `podman login` "
            f"if it is private. For a folder, write './{origin}'. {error}"
        ) from None
    return manifest


def _source_of(origin: OciReference) -> AbstractContextManager[_Source]:
    rule_file = file_with_rule(FullName.of(origin))
    if rule_file is not None:
        return nullcontext(Skopeo(origin, rule_file))
    # This is imported late, since httpx loads slowly.
    from agent_sandbox._images.registry.client import connect

    return connect(origin)


def _read_manifest(source: _Source, expected_digest: str) -> tuple[Any, str]:
    data = source.manifest(expected_digest)
    found = oci.digest_of(data)
    oci.check_digest(found, expected_digest or found)
    with reporting_read_errors("its manifest"):
        return json.loads(data), found


def _parts_of(manifest: Any) -> list[str]:
    layers = manifest["layers"] or []
    if len(layers) > oci.MAX_LAYERS:
        raise ImageError("it has too many layers.")
    parts = [manifest["config"], *layers]
    if any(part.get("urls") for part in parts):
        raise ImageError("it has a layer that is to be fetched from outside its registry.")
    SizeBudget().check(sum(part["size"] for part in parts))
    return [oci.valid_digest(part) for part in parts]
