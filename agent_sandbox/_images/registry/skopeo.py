"""Fetches an image's parts through skopeo, on a host whose settings have a rule for the image."""

import shutil
from collections.abc import Callable
from pathlib import Path

from agent_sandbox._cache.cache import disk_use
from agent_sandbox._errors import ImageError
from agent_sandbox._images.oci import digest_of
from agent_sandbox._images.origins import OciReference
from agent_sandbox._images.unpacking import SizeBudget
from agent_sandbox._provision.tools import ToolFailed, run_tool

_MANIFEST_SECONDS = 120
_PULL_SECONDS = 3600


class Skopeo:
    def __init__(self, origin: OciReference, rule_file: Path) -> None:
        program = shutil.which("skopeo")
        if program is None:
            raise ImageError(
                f"{rule_file} has a rule for it, such as a signature or a mirror, and following "
                "that needs `skopeo`. Install that, or pull the image with Podman or Docker, save "
                "it, and give the path of the archive."
            )
        self._program = program
        self._origin = origin
        self._rule_file = rule_file
        # Without this option, the host's settings say whether a registry needs TLS.
        self._without_tls = ["tls-verify=false"] if origin.on_loopback else []

    def manifest(self, digest: str) -> bytes:
        options = [f"--{option}" for option in self._without_tls]
        source = self._source(digest)
        return self._run("inspect", "--raw", *options, source, timeout=_MANIFEST_SECONDS)

    def save_parts(self, manifest_digest: str, digests: list[str], into: Path) -> None:
        def check_size() -> None:
            # A registry may send more bytes than its manifest declares.
            SizeBudget().check(sum(disk_use(into).values()))

        options = ["--quiet", "--retry-times=2", *(f"--src-{o}" for o in self._without_tls)]
        # Rules and signatures are for the name as it was written, and a variant's digest has none.
        source = self._source(self._origin.digest)
        self._run("copy", *options, source, f"dir:{into}", timeout=_PULL_SECONDS, watch=check_size)
        if digest_of((into / "manifest.json").read_bytes()) != manifest_digest:
            raise ImageError(
                f"skopeo was given another image than {manifest_digest}. Try again, or name the "
                "image by that digest."
            )

    def _source(self, digest: str) -> str:
        name = f"{self._origin.repository}@{digest}" if digest else self._origin.text
        return f"docker://{name}"

    def _run(self, *arguments: str, timeout: int, watch: Callable[[], None] | None = None) -> bytes:
        try:
            return run_tool(self._program, *arguments, timeout=timeout, watch=watch)
        except ToolFailed as error:
            raise ToolFailed(f"{self._rule_file} has a rule for it, and {error}") from None
