"""`agent-sandbox prepare`: does ahead of time what the first sandbox would do."""

from agent_sandbox._backends.base import Backend
from agent_sandbox._backends.registry import backend_named
from agent_sandbox._cli import options
from agent_sandbox._cli.console import showing_progress, stdout
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._images.image import Image
from agent_sandbox._sandbox.sandbox import Sandbox
from agent_sandbox._templates.probe_cache import forget_failures


def prepare(
    policy_file: options.PolicyFile = None,
    image_name: options.ImageName = None,
    apt: options.AptPackages = None,
    packages: options.Packages = None,
    minimal: options.Minimal = False,
    backend: options.BackendName = "auto",
) -> None:
    """Build and snapshot an image, so that the first sandbox is quick.

    A named backend that this host cannot run still gets all that needs no boot.
    """
    image = options.image_from(packages, minimal, image_name, apt)
    sandbox = Sandbox(options.policy_from(policy_file), image=image, backend=backend)
    forget_failures()
    with showing_progress("Preparing"):
        obstacle = None
        if backend != "auto":
            obstacle = _build_without_booting(backend_named(backend), image)
        if obstacle is None:
            with sandbox:
                outcome = f'Ready: {sandbox.backend}, with isolation "{sandbox.isolation}".'
        else:
            outcome = (
                f"All is ready for {backend} but the boot, which cannot be done here: {obstacle}"
            )
    stdout.print(outcome)


def _build_without_booting(backend: Backend, image: Image) -> str | None:
    """Build what needs no boot, and return why this host cannot run the backend, if it cannot."""
    try:
        backend.provision()
        backend.prepare(image)
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"{backend.title} cannot be prepared: {error}") from None
    try:
        backend.check_host()
    except BackendUnavailableError as error:
        return str(error)
    return None
