"""Where an image's system comes from, when it is not this host's."""

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._errors import InvalidArgumentError

# A path with `..` or `//` in it would reach a repository by a name that no rule or login matches.
_COMPONENT = r"[a-z0-9][a-z0-9._-]*"
_REFERENCE = re.compile(
    rf"(?P<repository>(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::\d+)?/)?{_COMPONENT}(?:/{_COMPONENT})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_FILE_TRANSPORTS = ("oci", "oci-archive", "docker-archive")


@dataclass(frozen=True)
class Debian:
    """Debian, with these packages."""

    apt: tuple[str, ...]

    def __str__(self) -> str:
        return "Debian"


@dataclass(frozen=True)
class OciFile:
    """An archive or a layout, and the name of one image in it if it has several."""

    path: Path
    name: str | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)


@dataclass(frozen=True)
class OciReference:
    """The name of an image in a registry."""

    text: str

    def __post_init__(self) -> None:
        if not _REFERENCE.fullmatch(self.text):
            raise InvalidArgumentError(
                f"{self.text!r} is neither an image's name nor a path. Write it like "
                "'python:3.13-slim', 'registry.example.com/team/app:1' or './image.tar'."
            )

    def __str__(self) -> str:
        return self.text

    @property
    def repository(self) -> str:
        return _REFERENCE.sub(r"\g<repository>", self.text)

    @property
    def tag(self) -> str:
        return _REFERENCE.sub(r"\g<tag>", self.text)

    @property
    def digest(self) -> str:
        return _REFERENCE.sub(r"\g<digest>", self.text)

    @property
    def on_loopback(self) -> bool:
        registry, slash, _ = self.repository.partition("/")
        host = registry.partition(":")[0] if slash else ""
        try:
            return host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False


Origin = Debian | OciFile | OciReference


def oci_origin(source: object) -> OciFile | OciReference:
    """Interpret the first argument of `Image.from_oci`."""
    if not isinstance(source, str | os.PathLike) or "\0" in os.fsdecode(source):
        raise InvalidArgumentError(
            f"Image.from_oci takes an image's name, or the path of an archive, not {source!r}."
        )
    text = os.fsdecode(source)
    if isinstance(source, str):
        transport, _, rest = text.partition(":")
        if transport in _FILE_TRANSPORTS and rest:
            path, _, name = rest.partition(":")
            return OciFile(_absolute(path), name or None)
        if not _is_path(text):
            return OciReference(text.removeprefix("docker://"))
    return OciFile(_absolute(text))


def _is_path(text: str) -> bool:
    """Decide by spelling alone, so that a file in the working folder cannot shadow a name."""
    return text.startswith(("/", ".", "~")) or text.endswith((".tar", ".tar.gz", ".tgz"))


def _absolute(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()
