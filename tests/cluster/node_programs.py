"""Puts what the node of scripts/kubernetes-cluster runs into a folder, installing nothing."""

import shutil
import sys
import tarfile
from pathlib import Path

from agent_sandbox._backends.kubernetes.oci_archive import write_archive
from agent_sandbox._provision import debian


def unpack_packages(into):
    with debian.archive() as archive:
        for package in ("containerd", "runc", "containernetworking-plugins"):
            archive.unpack(package, into)


def write_pause_image(folder):
    """Each pod has a container that only holds its namespaces, and no registry is in reach."""
    layer = folder / "layer.tar"
    with tarfile.open(layer, "w") as tar:
        tar.add(shutil.which("busybox"), "busybox")
    with (folder / "pause.tar").open("wb") as file:
        write_archive(file, layer, "localhost/pause:1", ["/busybox", "sleep", "inf"])
    layer.unlink()


if __name__ == "__main__":
    unpack_packages(Path(sys.argv[1], "debian"))
    write_pause_image(Path(sys.argv[1]))
