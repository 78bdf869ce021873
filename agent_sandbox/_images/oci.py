"""Reads an OCI image from a layout or an archive, checking each part against its digest."""

import gzip
import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from agent_sandbox._cache.cache import cached, digest, progress
from agent_sandbox._errors import ImageError
from agent_sandbox._images.origins import OciFile
from agent_sandbox._images.runtime import recipes_digest
from agent_sandbox._images.unpacking import CHUNK, Budget, Metered, Unpacker, malformed

Opener = Callable[[str], IO[bytes]]
"""Opens a file of a layout or an archive, or raises FileNotFoundError."""

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_NAME_ANNOTATIONS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_LONGEST_JSON = 8 * 1024 * 1024
_MAX_LAYERS = 500
MAX_INDEXES = 4


@dataclass(frozen=True)
class Contents:
    config: Any
    layers: list[tuple[str, str | None]]
    """Each one's file, and the digest of that file where the format has one."""


def architecture() -> str:
    return _ARCHITECTURES.get(platform.machine(), platform.machine())


def file_base(origin: OciFile) -> Path:
    with well_formed(), _opened(origin.path) as open_file:
        contents = _find(open_file, origin.name)

        def build(entry: Path) -> None:
            progress(f"Unpacking {origin}")
            unpack(contents, open_file, entry)

        # The configuration holds each layer's digest, so it names the whole image.
        return cached("bases", digest(recipes_digest("oci", "unpacking"), contents.config), build)


def unpack(contents: Contents, open_file: Opener, entry: Path) -> None:
    config = contents.config
    if (made_for := (config["os"], config["architecture"])) != ("linux", architecture()):
        raise ImageError(
            f"it is for {'/'.join(made_for)!r:.80}, and this host needs 'linux/{architecture()}'."
        )
    unpacked_digests = config["rootfs"].get("diff_ids") or []
    if not len(contents.layers) == len(unpacked_digests) <= _MAX_LAYERS:
        raise ImageError("it has too many layers, or others than its configuration lists.")
    unpacker, packed = Unpacker(entry / "tree"), Budget()
    for (name, packed_digest), unpacked_digest in zip(contents.layers, unpacked_digests):  # noqa: B905
        with malformed("a layer"), open_file(name) as file:
            found = Metered(file, packed).digest()
            check_digest(found, packed_digest or found)
            with _decompressed(file, entry) as layer:
                check_digest(unpacker.apply(layer), unpacked_digest)
    variables = (config.get("config") or {}).get("Env") or []
    usable = [text for text in variables if re.fullmatch(r"[^=\0]+=[^\0]*", text)]
    (entry / "environment.json").write_text(json.dumps(dict(v.split("=", 1) for v in usable)))


def contents_of(manifest: Any, open_file: Opener, folder: str) -> Contents:
    layers = [(_blob(layer, folder), layer["digest"]) for layer in manifest["layers"] or ()]
    config = manifest["config"]
    return Contents(_read_json(open_file, _blob(config, folder), config["digest"]), layers)


def for_this_host(index: Any) -> Any:
    """The entry of an index that this host can run."""
    wanted = {"os": "linux", "architecture": architecture()}
    entries = index["manifests"]
    fitting = [e for e in entries if wanted.items() <= e.get("platform", wanted).items()]
    if not fitting:
        raise ImageError(f"it has no variant for linux/{architecture()}, which this host needs.")
    return fitting[0]


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def check_digest(found: str, expected: object) -> None:
    if found != expected:
        raise ImageError(
            f"its part {expected!r:.80} does not match that digest, so it is damaged or was "
            "altered. Get the image again."
        )


def valid_digest(descriptor: Any) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", text := descriptor["digest"]):
        raise ImageError(f"it names a part by {text!r:.80}, which is not a SHA-256 digest.")
    return str(text)


@contextmanager
def well_formed() -> Iterator[None]:
    """An image's JSON may have any shape."""
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        raise ImageError(
            f"its manifest is not that of an OCI or Docker image ({error!r:.100})."
        ) from None


def folder_opener(folder: Path) -> Opener:
    def open_file(name: str) -> IO[bytes]:
        path = (folder / name).resolve()
        if not (path.is_relative_to(folder.resolve()) and path.is_file()):
            raise FileNotFoundError(f"there is no {name!r:.100}")
        return path.open("rb")

    return open_file


@contextmanager
def _opened(path: Path) -> Iterator[Opener]:
    if path.is_dir():
        yield folder_opener(path)
        return
    if not path.is_file():
        raise ImageError("there is no such file or folder. Check the path.")
    with ExitStack() as stack:
        with malformed("the archive"):
            file: Any = stack.enter_context(path.open("rb"))
            source: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            with (stream := Metered(source, Budget())).reading_headers():
                archive = stack.enter_context(tarfile.open(fileobj=stream, mode="r:"))
                members = {member.name.removeprefix("./"): member for member in archive}
            archive.fileobj = source  # each part is metered by itself from here on

        def open_file(name: str) -> IO[bytes]:
            if name not in members or not (content := archive.extractfile(members[name])):
                raise FileNotFoundError(f"there is no {name!r:.100}")
            return content

        yield open_file


def _find(open_file: Opener, name: str | None) -> Contents:
    # Docker's list comes first, since Docker also indexes variants that it has not saved.
    if _has(open_file, "manifest.json"):
        listed = _read_json(open_file, "manifest.json")
        image = _choose([(entry.get("RepoTags") or [], entry) for entry in listed], name)
        named_by = re.search(r"[0-9a-f]{64}", image["Config"])
        config = _read_json(open_file, image["Config"], named_by and f"sha256:{named_by[0]}")
        return Contents(config, [(layer, None) for layer in image["Layers"] or ()])
    if not _has(open_file, "index.json"):
        raise ImageError(
            "it has neither an index.json nor a manifest.json. Give an OCI layout, or an archive "
            "from `docker save`, `podman save` or `skopeo copy`."
        )
    by_names: dict[tuple[str, ...], list[Any]] = {}
    for entry in _read_json(open_file, "index.json")["manifests"]:
        notes = entry.get("annotations") or {}
        names = tuple(notes[key] for key in _NAME_ANNOTATIONS if key in notes)
        by_names.setdefault(names, []).append(entry)
    document = {"manifests": _choose([(list(k), v) for k, v in by_names.items()], name)}
    for _ in range(MAX_INDEXES):
        if "manifests" in document:
            entry = for_this_host(document)
            document = _read_json(open_file, _blob(entry, "blobs/sha256/"), entry["digest"])
    return contents_of(document, open_file, "blobs/sha256/")


def _choose(images: list[tuple[list[str], Any]], name: str | None) -> Any:
    def fits(names: list[str]) -> bool:
        return name is None or any(f"/{known}".endswith(f"/{name}") for known in names)

    if len(chosen := [image for names, image in images if fits(names)]) != 1:
        known = [names[0] for names, _ in images if names]
        raise ImageError(
            f"it holds {len(images)} images, named {known!r:.300}. Choose one, as in "
            "'oci:PATH:NAME', 'oci-archive:PATH:NAME' or 'docker-archive:PATH:NAME'."
        )
    return chosen[0]


def _has(open_file: Opener, name: str) -> bool:
    with malformed(name):
        try:
            open_file(name).close()
        except FileNotFoundError:
            return False
    return True


def _blob(descriptor: Any, folder: str) -> str:
    return folder + valid_digest(descriptor).removeprefix("sha256:")


def _read_json(open_file: Opener, name: str, expected: str | None = None) -> Any:
    with malformed(f"its {name!r:.100}"), open_file(name) as file:
        data = file.read(_LONGEST_JSON)
        if expected:
            check_digest(digest_of(data), expected)
        return json.loads(data)


@contextmanager
def _decompressed(file: IO[bytes], scratch: Path) -> Iterator[io.BufferedReader]:
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    if magic != _ZSTD:
        yield cast(io.BufferedReader, gzip.GzipFile(fileobj=file) if magic[:2] == _GZIP else file)
        return
    if not (zstd := shutil.which("zstd")):
        raise ImageError("its layers are compressed with zstd. Install `zstd`.")
    with tempfile.TemporaryFile(dir=scratch) as copy:
        shutil.copyfileobj(file, copy, CHUNK)
        copy.seek(0)
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([zstd, "--decompress", "--stdout"], stdin=copy, **pipes) as process:
            yield cast(io.BufferedReader, process.stdout)
