"""An Image as a pod's image: its tag, and the archive that a user pushes under that tag."""

import io
import json
import re
import tarfile
import tempfile
from pathlib import Path

from agent_sandbox._atomic import atomic_write
from agent_sandbox._backends.kubernetes.oci_archive import add_file, write_archive
from agent_sandbox._cache.cache import digest, progress, section, writing_cache
from agent_sandbox._cache.pruning import building
from agent_sandbox._errors import host_files
from agent_sandbox._images.image import Image
from agent_sandbox._images.origins import OciFile
from agent_sandbox._images.rootfs import RootFS, build_rootfs, files_identity
from agent_sandbox._images.runtime import INIT, fingerprint, program_files, runtime_folder

ATTACH = "/usr/sbin/sandbox-attach"
CLOSED_FOLDER = "/sandbox-closed"
"""Only root can enter it. It hides a file of the node's that the kubelet mounts writable."""
_MANIFEST = "/etc/sandbox-pod.json"
_ACCOUNT_FILES = ("passwd", "group")
# The code's user is 1000 in an image. In a pod, the guest program fills in the real id.
_AGENT_IDS = re.compile(r"(?m)^agent:x:1000:(1000:)?")


def tag_of(image: Image) -> str:
    """Name the description and the guest program. The application needs no build for that."""
    origin = image._origin
    # An application need not have the archive that its image was built from.
    source = [origin.path.name, origin.name] if isinstance(origin, OciFile) else repr(origin)
    description = [sorted(image.packages), image.preload, image.programs, source]
    return digest(description, files_identity(image), sorted(fingerprint(program_files("", ""))))


def write_image(image: Image, reference: str, path: Path) -> None:
    with building(), tempfile.TemporaryDirectory(dir=section("scratch")) as scratch:
        rootfs = build_rootfs(image)
        progress("Writing the image")
        layer = Path(scratch, "layer.tar")
        with writing_cache():
            _write_layer(rootfs, tag_of(image), layer)
        with host_files(f"write {path}"), atomic_write(path) as output:
            write_archive(output, layer, reference, [INIT])


def _write_layer(rootfs: RootFS, tag: str, path: Path) -> None:
    accounts = {name: _accounts(rootfs.tree / "etc" / name) for name in _ACCOUNT_FILES}
    manifest = {"tag": tag, "preload": rootfs.preload, "accounts": accounts}
    with (rootfs.tree / INIT.lstrip("/")).open("rb") as init:
        interpreter_line = init.readline()
    attach = interpreter_line + (runtime_folder() / "pod/attach.py").read_bytes()
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as layer:
        layer.add(rootfs.tree, ".", filter=_for_pod)
        add_file(layer, f".{_MANIFEST}", io.BytesIO(json.dumps(manifest).encode()))
        add_file(layer, f".{ATTACH}", io.BytesIO(attach), 0o755)
        closed = tarfile.TarInfo(f".{CLOSED_FOLDER}")
        closed.type = tarfile.DIRTYPE
        closed.mode = 0o700
        layer.addfile(closed)


def _accounts(path: Path) -> str:
    text = path.read_text(encoding="utf-8", errors="surrogateescape")
    return _AGENT_IDS.sub(lambda line: line[0].replace("1000", "{id}"), text)


def _for_pod(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    name = member.name.removeprefix("./etc/")
    if name in _ACCOUNT_FILES:
        member.type = tarfile.SYMTYPE
        member.linkname = f"../run/sandbox/{name}"
        member.size = 0
    return member
