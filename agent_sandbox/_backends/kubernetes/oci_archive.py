"""Writes an image of one layer as an OCI archive, which container tools can load or push."""

import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CONFIG = "application/vnd.oci.image.config.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar"

_Descriptor = dict[str, object]


def write_archive(
    output: IO[bytes], layer_tar: Path, reference: str, entrypoint: Sequence[str]
) -> None:
    """The layer is left uncompressed, since whatever pushes it compresses it."""
    with tarfile.open(fileobj=output, mode="w|") as archive:
        with layer_tar.open("rb") as file:
            layer = _add_blob(archive, _LAYER, file)
        settings = {
            "architecture": _ARCHITECTURES[platform.machine()],
            "os": "linux",
            "config": {"Entrypoint": list(entrypoint)},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        }
        config = _add_blob(archive, _CONFIG, _json_file(settings))
        contents = {"schemaVersion": 2, "mediaType": _MANIFEST, "config": config, "layers": [layer]}
        manifest = _add_blob(archive, _MANIFEST, _json_file(contents))
        manifest["annotations"] = {
            "io.containerd.image.name": reference,
            "org.opencontainers.image.ref.name": reference,
        }
        add_file(archive, "index.json", _json_file({"schemaVersion": 2, "manifests": [manifest]}))
        add_file(archive, "oci-layout", _json_file({"imageLayoutVersion": "1.0.0"}))


def _add_blob(
    archive: tarfile.TarFile, media_type: str, file: io.BufferedReader | io.BytesIO
) -> _Descriptor:
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    size = add_file(archive, f"blobs/sha256/{digest}", file)
    return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": size}


def add_file(archive: tarfile.TarFile, name: str, file: IO[bytes], mode: int = 0o644) -> int:
    """Returns the file's size."""
    member = tarfile.TarInfo(name)
    member.mode = mode
    member.size = file.seek(0, io.SEEK_END)
    file.seek(0)
    archive.addfile(member, file)
    return member.size


def _json_file(value: object) -> io.BytesIO:
    return io.BytesIO(json.dumps(value).encode())
