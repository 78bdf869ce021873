"""Pulls an OCI image through skopeo, which knows the host's logins, mirrors and trust policy."""

import json
import shutil
from pathlib import Path
from typing import Any

from agent_sandbox import _settings
from agent_sandbox._cache.cache import cached, digest, disk_use, progress
from agent_sandbox._errors import ImageError
from agent_sandbox._images import oci
from agent_sandbox._images.origins import OciReference
from agent_sandbox._images.runtime import recipes_digest
from agent_sandbox._images.unpacking import SizeBudget, reporting_read_errors
from agent_sandbox._provision.tools import ToolFailed, run_tool

_MANIFEST_SECONDS = 120
_PULL_SECONDS = 3600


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

    recipe = recipes_digest("registry", "oci", "unpacking")
    return cached("bases", digest(recipe, origin.text, oci.architecture()), build)


def _pull(origin: OciReference, into: Path) -> Any:
    if not (_settings.downloads_allowed() or origin.on_loopback):
        raise ImageError(
            "AGENT_SANDBOX_DOWNLOADS=0 forbids pulling it. Give the path of an archive instead."
        )
    skopeo = shutil.which("skopeo")
    if skopeo is None:
        raise ImageError("pulling it needs `skopeo`. Install that, or give the path of an archive.")
    progress(f"Pulling {origin}")
    verify = f"tls-verify={not origin.on_loopback}".lower()

    def read_manifest(pinned: str) -> tuple[Any, str]:
        name = f"{origin.repository}@{pinned}" if pinned else origin.text
        command = ("inspect", "--raw", f"--{verify}", f"docker://{name}")
        data = run_tool(skopeo, *command, timeout=_MANIFEST_SECONDS)
        found = oci.digest_of(data)
        oci.check_digest(found, pinned or found)
        with reporting_read_errors("its manifest"):
            return json.loads(data), found

    def check_size() -> None:
        # A registry may send more bytes than its manifest declares.
        budget.check(sum(disk_use(into).values()))

    budget = SizeBudget()
    try:
        manifest, pinned = read_manifest(origin.digest)
        for _ in range(oci.MAX_INDEX_DEPTH):
            if "manifests" in manifest:
                manifest, pinned = read_manifest(oci.valid_digest(oci.for_this_host(manifest)))
        parts = [manifest["config"], *(manifest["layers"] or ())]
        if any(part.get("urls") for part in parts):
            raise ImageError("it has a layer that is to be fetched from outside its registry.")
        budget.check(sum(part["size"] for part in parts))
        run_tool(
            skopeo,
            "copy",
            "--quiet",
            "--retry-times=2",
            f"--src-{verify}",
            f"docker://{origin.repository}@{pinned}",
            f"dir:{into}",
            timeout=_PULL_SECONDS,
            watch=check_size,
        )
    except ToolFailed as error:
        raise ImageError(
            "it cannot be pulled. Check the name, and log in with `skopeo login` or `docker login` "
            f"if it is private. For a folder, write './{origin}'. {error}"
        ) from None
    return manifest
