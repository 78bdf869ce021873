"""Reads an OCI image from a layout or an archive, checking each part against its digest."""

import gzip
import hashlib
import io
import json
import platform
import re
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO, Any, cast

from agent_sandbox._cache.cache import cached, digest, progress
from agent_sandbox._errors import ImageError
from agent_sandbox._images.origins import OciFile
from agent_sandbox._images.runtime import recipes_digest
from agent_sandbox._images.unpacking import (
    MeteredStream,
    SizeBudget,
    Unpacker,
    reporting_read_errors,
)

Opener = Callable[[str], IO[bytes]]
"""Opens a file of a layout or an archive, or raises FileNotFoundError."""

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_NAME_ANNOTATIONS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
_GZIP = b"\x1f\x8b"
_ZSTD = b"\x28\xb5\x2f\xfd"
MAX_JSON_BYTES = 8 * 1024 * 1024
MAX_LAYERS = 500
MAX_INDEX_DEPTH = 4


@dataclass(frozen=True)
class Contents:
    """One image's configuration and layers."""

    config: Any
    layers: list[tuple[str, str | None]]
    """Each layer's file name, and that file's digest if the format records one."""


def architecture() -> str:
    return _ARCHITECTURES.get(platform.machine(), platform.machine())


def file_base(origin: OciFile) -> Path:
    """Return the cache entry of an image from a file or folder, unpacking it if necessary."""
    with reporting_bad_json(), _opened(origin.path) as open_file:
        contents = _find(open_file, origin.name)

        def build(entry: Path) -> None:
            progress(f"Unpacking {origin}")
            unpack(contents, open_file, entry)

        # The configuration lists each layer's digest, so it identifies the whole image.
        return cached("bases", digest(recipes_digest("oci", "unpacking"), contents.config), build)


def unpack(contents: Contents, open_file: Opener, entry: Path) -> None:
    """Verify the layers, and write the image's `tree` and `environment.json` into `entry`."""
    config = contents.config
    made_for = (config["os"], config["architecture"])
    if made_for != ("linux", architecture()):
        raise ImageError(
            f"it is for {'/'.join(made_for)!r:.80}, and this host needs 'linux/{architecture()}'."
        )
    unpacked_digests = config["rootfs"].get("diff_ids") or []
    if not len(contents.layers) == len(unpacked_digests) <= MAX_LAYERS:
        raise ImageError("it has too many layers, or others than its configuration lists.")
    unpacker = Unpacker(entry / "tree")
    packed_budget = SizeBudget()
    for (name, packed_digest), unpacked_digest in zip(
        contents.layers, unpacked_digests, strict=True
    ):
        with reporting_read_errors("a layer"), open_file(name) as file:
            found = MeteredStream(file, packed_budget).digest()
            check_digest(found, packed_digest or found)
            with _decompressed(file) as layer:
                check_digest(unpacker.apply(layer), unpacked_digest)
    variables = (config.get("config") or {}).get("Env") or []
    usable = [text for text in variables if re.fullmatch(r"[^=\0]+=[^\0]*", text)]
    (entry / "environment.json").write_text(json.dumps(dict(v.split("=", 1) for v in usable)))


def contents_of(manifest: Any, open_file: Opener, folder: str) -> Contents:
    layers = [(_blob(layer, folder), layer["digest"]) for layer in manifest["layers"] or ()]
    config = manifest["config"]
    return Contents(_read_json(open_file, _blob(config, folder), config["digest"]), layers)


def for_this_host(index: Any) -> Any:
    """Return the first entry of an index that this host can run."""
    wanted = {"os": "linux", "architecture": architecture()}
    entries = index["manifests"]
    matching = [e for e in entries if wanted.items() <= e.get("platform", wanted).items()]
    if not matching:
        raise ImageError(f"it has no variant for linux/{architecture()}, which this host needs.")
    return matching[0]


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def check_digest(found: str, expected: object) -> None:
    if found != expected:
        raise ImageError(
            f"its part {expected!r:.80} does not match that digest, so it is damaged or was "
            "altered. Get the image again."
        )


def valid_digest(descriptor: Any) -> str:
    text = descriptor["digest"]
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", text):
        raise ImageError(f"it names a part by {text!r:.80}, which is not a SHA-256 digest.")
    return str(text)


@contextmanager
def reporting_bad_json() -> Iterator[None]:
    """Report the errors that JSON of an unexpected shape causes as an ImageError."""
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
        with reporting_read_errors("the archive"):
            file: Any = stack.enter_context(path.open("rb"))
            source: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            stream = MeteredStream(source, SizeBudget())
            with stream.reading_headers():
                archive = stack.enter_context(tarfile.open(fileobj=stream, mode="r:"))
                members = {member.name.removeprefix("./"): member for member in archive}
            archive.fileobj = source  # From here on, each member is metered separately.

        def open_file(name: str) -> IO[bytes]:
            content = archive.extractfile(members[name]) if name in members else None
            if content is None:
                raise FileNotFoundError(f"there is no {name!r:.100}")
            return content

        yield open_file


def _find(open_file: Opener, name: str | None) -> Contents:
    # Docker's manifest.json is preferred, because its index.json also lists unsaved variants.
    if _has(open_file, "manifest.json"):
        listed = _read_json(open_file, "manifest.json")
        image = _choose([(entry.get("RepoTags") or [], entry) for entry in listed], name)
        hash_in_name = re.search(r"[0-9a-f]{64}", image["Config"])
        expected = f"sha256:{hash_in_name[0]}" if hash_in_name else None
        config = _read_json(open_file, image["Config"], expected)
        return Contents(config, [(layer, None) for layer in image["Layers"] or ()])
    if not _has(open_file, "index.json"):
        raise ImageError(
            "it has neither an index.json nor a manifest.json. Give an OCI layout, or an archive "
            "from `docker save`, `podman save` or `skopeo copy`."
        )
    by_names: dict[tuple[str, ...], list[Any]] = {}
    for entry in _read_json(open_file, "index.json")["manifests"]:
        annotations = entry.get("annotations") or {}
        names = tuple(annotations[key] for key in _NAME_ANNOTATIONS if key in annotations)
        by_names.setdefault(names, []).append(entry)
    candidates = [(list(names), entries) for names, entries in by_names.items()]
    document = {"manifests": _choose(candidates, name)}
    for _ in range(MAX_INDEX_DEPTH):
        if "manifests" in document:
            entry = for_this_host(document)
            document = _read_json(open_file, _blob(entry, "blobs/sha256/"), entry["digest"])
    return contents_of(document, open_file, "blobs/sha256/")


def _choose(images: list[tuple[list[str], Any]], name: str | None) -> Any:
    def fits(names: list[str]) -> bool:
        return name is None or any(f"/{known}".endswith(f"/{name}") for known in names)

    chosen = [image for names, image in images if fits(names)]
    if len(chosen) != 1:
        known = [names[0] for names, _ in images if names]
        raise ImageError(
            f"it holds {len(images)} images, named {known!r:.300}. Choose one, as in "
            "'oci:PATH:NAME', 'oci-archive:PATH:NAME' or 'docker-archive:PATH:NAME'."
        )
    return chosen[0]


def _has(open_file: Opener, name: str) -> bool:
    with reporting_read_errors(name):
        try:
            open_file(name).close()
        except FileNotFoundError:
            return False
    return True


def _blob(descriptor: Any, folder: str) -> str:
    return folder + valid_digest(descriptor).removeprefix("sha256:")


def _read_json(open_file: Opener, name: str, expected: str | None = None) -> Any:
    with reporting_read_errors(f"its {name!r:.100}"), open_file(name) as file:
        data = file.read(MAX_JSON_BYTES)
        if expected:
            check_digest(digest_of(data), expected)
        return json.loads(data)


@contextmanager
def _decompressed(file: IO[bytes]) -> Iterator[io.BufferedReader]:
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    if magic != _ZSTD:
        yield cast(io.BufferedReader, gzip.GzipFile(fileobj=file) if magic[:2] == _GZIP else file)
        return
    zstd = zstd_module()
    try:
        yield zstd.ZstdFile(file)
    except zstd.ZstdError as error:
        raise tarfile.ReadError(error) from None


def zstd_module() -> ModuleType:
    name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    try:
        return import_module(name)
    except ImportError:
        raise ImageError(
            "its layers are compressed with zstd, and this Python was built without that. Use "
            "another Python, or give an archive from `docker save` or `podman save`."
        ) from None
