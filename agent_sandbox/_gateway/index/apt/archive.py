"""Debian's archive, through an apt on the host that verifies all that it fetches. This blocks.

It is the apt that builds `Image.debian`, so it has the same release, mirror and keys.
"""

import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import BinaryIO

from agent_sandbox._gateway.index.apt.catalog import Catalog, Release
from agent_sandbox._images.host_apt import HostApt
from agent_sandbox._provision.tools import ToolFailed

# A mirror drops a package's file once an update has replaced it.
_MAX_AGE_SECONDS = 3600
_PLAIN_LISTS = ("-o", "Acquire::GzipIndexes=false")


class Archive:
    """All the sandboxes of a process share one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._apt = HostApt(folder)
        self.codename = self._apt.codename
        self._lock = threading.Lock()
        self._catalog: Catalog | None = None
        self._updated_at = 0.0

    def catalog(self) -> Catalog:
        with self._lock:
            if self._catalog is None or time.monotonic() - self._updated_at > _MAX_AGE_SECONDS:
                self._apt.get("update", "--error-on=any", *_PLAIN_LISTS)
                lists = sorted(self._apt.folder.glob("lists/*Packages"))
                self._catalog = Catalog(lists, self._folder / "next-listing")
                self._catalog.listing = self._catalog.listing.replace(self._folder / "listing")
                self._updated_at = time.monotonic()
            return self._catalog

    def download(self, release: Release) -> BinaryIO:
        """The file has no name, so it goes when it is closed."""
        into = Path(tempfile.mkdtemp(dir=self._apt.folder))
        try:
            self._apt.get("download", f"{release.package}={release.version}", cwd=into.name)
            for path in into.glob("*.deb"):
                return path.open("rb")
            raise ToolFailed("apt fetched nothing")
        finally:
            shutil.rmtree(into)
