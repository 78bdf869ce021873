"""`agent-sandbox kubernetes`: writes what a cluster needs. It contacts no cluster."""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import typer

from agent_sandbox._backends.base import Resources
from agent_sandbox._backends.capabilities import needed_by
from agent_sandbox._backends.kubernetes.backend import BACKEND, require_extra
from agent_sandbox._backends.kubernetes.images import tag_of, write_image
from agent_sandbox._backends.kubernetes.manifests import manifests
from agent_sandbox._backends.kubernetes.pod_spec import PodSpec
from agent_sandbox._backends.kubernetes.settings import NAME, NAMESPACE_VARIABLE, Settings
from agent_sandbox._cli import options
from agent_sandbox._cli.console import showing_progress
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._images.image import Image
from agent_sandbox._policy import disk_in_memory_mb

kubernetes = typer.Typer(
    name="kubernetes", help="Write a cluster's manifests and images.", no_args_is_help=True
)


FromPython = Annotated[
    str | None,
    typer.Option(metavar="MODULE:NAME", help="Import the Image from your application's code."),
]


@kubernetes.command("manifests")
def print_manifests(
    service_account: Annotated[
        str, typer.Option(metavar="NAMESPACE:NAME", help="The application's service account.")
    ],
    warm: Annotated[
        int, typer.Option(metavar="N", min=0, help="Keep N pods ready. It needs Agent Sandbox.")
    ] = 0,
    policy_file: options.PolicyFile = None,
    image_name: options.ImageName = None,
    apt: options.AptPackages = None,
    packages: options.Packages = None,
    minimal: options.Minimal = False,
    from_python: FromPython = None,
) -> None:
    """Print a namespace, its permissions, a policy that denies all traffic, and a warm pool."""
    require_extra()
    import yaml

    settings = Settings.from_environment()
    if not re.fullmatch(f"{NAME}:{NAME}", service_account):
        raise InvalidArgumentError(
            f"--service-account is {service_account!r}. Write it like shop:backend, with the "
            "namespace first."
        )
    account_namespace, account = service_account.split(":")
    if account_namespace == settings.namespace:
        raise InvalidArgumentError(
            f"The manifests cut every pod in {settings.namespace} off the network, and your "
            f"application runs there. Name another namespace in {NAMESPACE_VARIABLE}."
        )
    policy = options.policy_from(policy_file)
    BACKEND.capabilities.require(needed_by(policy), BACKEND.title)
    resources = replace(Resources.of(policy), disk_mb=disk_in_memory_mb(policy))
    image = _image_from(from_python, options.image_from(packages, minimal, image_name, apt))
    spec = PodSpec(settings, tag_of(image), resources)
    objects = manifests(spec, account_namespace, account, warm)
    yaml.safe_dump_all(objects, sys.stdout, sort_keys=False)


@kubernetes.command("image")
def save_image(
    archive: Annotated[Path, typer.Argument(help="The OCI archive to write.")],
    image_name: options.ImageName = None,
    apt: options.AptPackages = None,
    packages: options.Packages = None,
    minimal: options.Minimal = False,
    from_python: FromPython = None,
) -> None:
    """Build an image, write it as an OCI archive, and print the name to push it under."""
    image = _image_from(from_python, options.image_from(packages, minimal, image_name, apt))
    reference = f"{Settings.from_environment().repository}:{tag_of(image)}"
    with showing_progress("Building"):
        write_image(image, reference, archive)
    print(reference)


def _image_from(python_name: str | None, described: Image) -> Image:
    if python_name is None:
        return described
    if described != Image():
        raise InvalidArgumentError("--from-python names a whole image. Leave its options out.")
    sys.path.insert(0, os.getcwd())
    try:
        image = resolve_name(python_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidArgumentError(f"--from-python cannot import {python_name}: {error}") from None
    if not isinstance(image, Image):
        raise InvalidArgumentError(f"--from-python {python_name} is not an Image.")
    return image
