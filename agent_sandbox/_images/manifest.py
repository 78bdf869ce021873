"""An image's description as plain JSON, and as a line of text."""

import base64
from pathlib import Path
from typing import Any

from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._images.image import Image
from agent_sandbox._images.origins import Debian, OciFile, OciReference

_VERSION = 1


def to_manifest(image: Image) -> dict[str, Any]:
    """Describe an image as JSON values. Host files appear as paths, without their content."""
    manifest: dict[str, Any] = {
        "version": _VERSION,
        "packages": list(image.packages),
        "preload": None if image.preload is None else list(image.preload),
        "programs": list(image.programs),
        "files": {place: _describe_file(source) for place, source in image.files},
    }
    match image._origin:
        case Debian(apt):
            manifest["debian"] = list(apt)
        case OciFile(path, name):
            manifest["oci_file"] = {"path": str(path), "name": name}
        case OciReference(text):
            manifest["oci_reference"] = text
    return manifest


def _describe_file(source: Path | bytes) -> dict[str, str]:
    if isinstance(source, bytes):
        return {"base64": base64.b64encode(source).decode()}
    return {"path": str(source)}


def from_manifest(manifest: Any) -> Image:
    """Validate a manifest and return its Image. Building that reads the host files it names."""
    try:
        if manifest["version"] != _VERSION:
            raise ValueError(f"it is of version {manifest['version']!r}, and not {_VERSION}")
        options = {name: manifest[name] for name in ("packages", "preload", "programs")}
        options["files"] = {
            place: source.get("path") or base64.b64decode(source["base64"], validate=True)
            for place, source in manifest["files"].items()
        }
        if "debian" in manifest:
            return Image.debian(manifest["debian"], **options)
        if "oci_reference" in manifest:
            return Image(**options)._set_origin(OciReference(manifest["oci_reference"]))
        if "oci_file" in manifest:
            path = manifest["oci_file"]["path"]
            name = manifest["oci_file"]["name"]
            return Image(**options)._set_origin(
                OciFile(Path(path), name if name is None else str(name))
            )
        return Image(**options)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"The description of an image cannot be read ({type(error).__name__}: {error}). "
            "Use the release of this library that wrote it."
        ) from None


def label(image: Image) -> str:
    """Summarize an image in one line, for listings of the cache."""
    contents = ", ".join([*image._apt, *image.packages, *image.programs, *dict(image.files)])
    origin = str(image._origin or "")
    return " + ".join(part for part in (origin, contents) if part) or "minimal"
