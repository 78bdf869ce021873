"""`agent-sandbox kubernetes`: writes what a cluster needs. It contacts no cluster."""

import re
import sys
from dataclasses import replace
from pathlib import Path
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
from agent_sandbox._policy import disk_in_memory_mb

kubernetes = typer.Typer(
    name="kubernetes", help="Write a cluster's manifests and images.", no_args_is_help=True
)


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
    image = options.image_from(packages, minimal, image_name, apt)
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
) -> None:
    """Build an image, write it as an OCI archive, and print the name to push it under."""
    image = options.image_from(packages, minimal, image_name, apt)
    reference = f"{Settings.from_environment().repository}:{tag_of(image)}"
    with showing_progress("Building"):
        write_image(image, reference, archive)
    print(reference)
