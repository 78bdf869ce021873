"""The options that several commands share, and the sandbox's arguments that they stand for."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from agent_sandbox._backends.registry import backend_names
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Policy
from agent_sandbox._policy.secrets import looks_like_credential

PolicyFile = Annotated[
    Path | None,
    typer.Option("--policy", metavar="FILE", help="Limits, allowed hosts and secrets, in TOML."),
]
Inputs = Annotated[
    list[Path] | None,
    typer.Option("--input", metavar="PATH", help="Copy a file or folder to /inputs. Repeatable."),
]
Outputs = Annotated[
    Path | None,
    typer.Option("--outputs", metavar="DIR", help="Copy what is saved in /outputs to this folder."),
]
Variables = Annotated[
    list[str] | None,
    typer.Option(
        "--env", metavar="NAME[=VALUE]", help="Set a variable, or pass the host's. Repeatable."
    ),
]
Packages = Annotated[
    list[str] | None,
    typer.Option("--package", metavar="NAME", help="Add a Python package. Repeatable."),
]
Minimal = Annotated[bool, typer.Option("--minimal", help="The same as --image minimal.")]
ImageName = Annotated[
    str | None,
    typer.Option(
        "--image",
        metavar="NAME",
        help="default, minimal, data-science, coding, debian, or an OCI image's name or archive.",
    ),
]
AptPackages = Annotated[
    list[str] | None,
    typer.Option("--apt", metavar="NAME", help="Add a Debian package to the image. Repeatable."),
]
Workspace = Annotated[
    Path | None,
    typer.Option("--workspace", metavar="DIR", help="Work on a copy of this folder."),
]
BackendName = Annotated[
    str,
    typer.Option("--backend", metavar="NAME", help=f"One of auto, {', '.join(backend_names())}."),
]
AuditFile = Annotated[
    Path | None, typer.Option("--audit", metavar="FILE", help="Append an audit log to this file.")
]


def policy_from(file: Path | None) -> Policy:
    return Policy() if file is None else Policy.from_file(file)


def image_from(
    packages: list[str] | None,
    minimal: bool,
    name: str | None = None,
    apt: list[str] | None = None,
    programs: Iterable[str] = (),
) -> Image:
    """`programs` are copied from the host, unless the image is a system that must have its own."""
    added = packages or []
    if minimal and name not in (None, "minimal"):
        raise InvalidArgumentError(f"--minimal and --image {name} are two images. Give one.")
    name = "minimal" if minimal else name or ("debian" if apt else "default")
    if apt and name not in ("coding", "debian"):
        raise InvalidArgumentError("--apt needs --image coding or --image debian.")
    match name:
        case "default":
            return Image(dict.fromkeys([*Image().packages, *added]), programs=programs)
        case "minimal":
            return Image(dict.fromkeys(added), programs=programs)
        case "data-science":
            return Image(Image.data_science(added).packages, programs=programs)
        case "coding":
            return Image.coding(apt or (), added)
        case "debian":
            return Image.debian(apt or (), added, programs=programs)
    return Image.from_oci(name, packages=added, programs=programs)


def inputs_from(paths: list[Path] | None) -> list[Path]:
    for path in paths or ():
        if not os.path.exists(os.path.expanduser(path)):
            raise InvalidArgumentError(f"--input {path} does not exist. Check the path.")
    return [Path(os.path.abspath(os.path.expanduser(path))) for path in paths or ()]


def environment_from(variables: list[str] | None, policy: Policy) -> dict[str, str]:
    environment = {}
    for variable in variables or ():
        name, has_value, value = variable.partition("=")
        if not has_value and name not in os.environ:
            raise InvalidArgumentError(
                f"--env {name}: there is no such variable here. Set it, or pass {name}=VALUE."
            )
        environment[name] = value if has_value else os.environ[name]
        if looks_like_credential(name, environment[name], policy.secrets):
            raise InvalidArgumentError(
                f"--env {name} looks like a credential, which the code could read and pass on. "
                "Leave it out, and put this in the file for --policy, with the API's own host:\n\n"
                '  network = ["api.example.com"]\n'
                f'  secrets.{name} = {{ env = "{name}", hosts = ["api.example.com"] }}'
            )
    return environment
