"""Decides a loaded sandbox's policy and image, and whether a stored memory may be used."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from pydantic import ValidationError

from agent_sandbox._backends.base import SnapshotBackend
from agent_sandbox._backends.capabilities import require_isolation
from agent_sandbox._backends.registry import backend_named
from agent_sandbox._checkpoints.archive import Save
from agent_sandbox._checkpoints.keys import key_path
from agent_sandbox._checkpoints.manifest import LIMITS, Memory, conditions_of
from agent_sandbox._config import arguments
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._errors import BackendUnavailableError, InvalidArgumentError
from agent_sandbox._images.image import Image
from agent_sandbox._images.manifest import from_manifest
from agent_sandbox._policy import Policy, installs, packages, set_fields
from agent_sandbox._templates import selection
from agent_sandbox._templates.failures import cannot_start
from agent_sandbox._warnings import warn_once

logger = logging.getLogger("agent_sandbox")

_FIXED_IN_MEMORY = (
    "cpus",
    "memory_mb",
    "disk_mb",
    "max_processes",
    "allow_programs",
    "visible_inputs",
)


class MemoryUnusable(Exception):
    """A memory image cannot be restored here. The message is the reason, as a clause."""


def config_for(save: Save, requested: SandboxConfig, image: Image | None) -> SandboxConfig:
    """What the caller leaves unset is as it was saved."""
    policy = _policy(save, set_fields(_saved_policy(save)) | set_fields(requested.policy))
    saved_env = {
        name: value for name, value in save.manifest.env.items() if name not in policy.secrets
    }
    env = arguments.environment(saved_env | requested.env, policy)
    return replace(requested, policy=policy, image=image or _saved_image(save, policy), env=env)


def backend_for_memory(save: Save, config: SandboxConfig) -> SnapshotBackend:
    """The backend that can restore the save's memory here. Raises if there is none. Blocks."""
    saved = _saved_policy(save)
    try:
        if not save.is_trusted:
            raise MemoryUnusable(
                f"this user's key ({key_path()}) does not vouch for it, so someone else made it or "
                "it was changed"
            )
        check_limits(saved, config.policy)
        if config.image != from_manifest(save.manifest.image):
            raise MemoryUnusable("it was saved with another image")
        return backend_for(save.manifest.memory, config)
    except MemoryUnusable as unusable:
        raise memory_refused(save, str(unusable)) from None


def backend_for(memory: Memory, config: SandboxConfig) -> SnapshotBackend:
    """Raises MemoryUnusable if this host is not like the one that the memory is from. Blocks."""
    if memory.has_root != config.policy.allow_root:
        raise MemoryUnusable(f"it was saved with allow_root={memory.has_root}")
    choices = selection.candidates(config.backend)
    backend = backend_named(memory.backend) if memory.backend in choices else None
    if not isinstance(backend, SnapshotBackend):
        raise MemoryUnusable(f"it was saved on the backend {memory.backend!r}")
    try:
        require_isolation(backend.isolation or "shared-kernel", config.policy.min_isolation)
        backend.check_host()
        conditions = conditions_of(backend)
    except BackendUnavailableError as error:
        raise MemoryUnusable(str(cannot_start(backend, error))) from None
    for name, value in conditions.items():
        if value != memory.conditions.get(name):
            raise MemoryUnusable(f"{name} is not the one that it was saved with")
    if backend.name != choices[0]:
        warn_once(f"Using {backend.title} ({backend.isolation}), as its state was saved on it.")
    return backend


def check_limits(saved: Policy, wanted: Policy) -> None:
    """Raises MemoryUnusable if a limit differs that a running guest cannot change."""
    for name in _FIXED_IN_MEMORY:
        if getattr(saved, name) != getattr(wanted, name):
            raise MemoryUnusable(f"it was saved with {name}={getattr(saved, name)!r}")


def stored_policy(limits: Mapping[str, object]) -> Policy:
    try:
        return Policy.model_validate(limits)
    except ValidationError:
        raise MemoryUnusable("it was saved with limits that this release does not know") from None


def memory_refused(save: Save, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Cannot restore the memory in {save.path}: {reason.rstrip('.')}. "
        "Pass files_only=True for a fresh sandbox with its files."
    )


def _saved_policy(save: Save) -> Policy:
    """A stranger's save can only tighten the defaults."""
    limits = {name: value for name, value in save.manifest.limits.items() if name in LIMITS}
    if not save.is_trusted:
        for name, default in Policy():
            if isinstance(default, int) and name in limits:
                limits[name] = min(default, getattr(_policy(save, {name: limits[name]}), name))
    return _policy(save, limits)


def _policy(save: Save, fields: dict[str, object]) -> Policy:
    try:
        return Policy.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InvalidArgumentError(
            f"The limits in {save.path} and the given policy make no policy: "
            f"{'.'.join(map(str, problem['loc']))} {problem['msg']}"
        ) from None


def _saved_image(save: Save, policy: Policy) -> Image:
    """A stranger's save gets no host file, program or registry, and only permitted packages."""
    described = save.manifest.image
    if save.is_trusted:
        return from_manifest(described)
    plain = {name: described.get(name) for name in ("version", "packages", "preload")}
    if any(described[name] for name in described.keys() - plain.keys()):
        logger.warning(
            "%s was made on an image with programs or files of its host, and gets only that "
            "image's packages. Pass `image` to choose another.",
            save.path,
        )
        plain["preload"] = None
    image = from_manifest(plain | {"programs": [], "files": {}})
    permitted = (*Image().packages, *installs.entries_for("pip", policy.allow_install))
    refused = [name for name in image.packages if not packages.allows(permitted, name)]
    if refused:
        logger.warning(
            "%s names packages that the policy's allow_install does not, and is loaded without "
            "them: %.500s. Allow them, or pass `image`.",
            save.path,
            " ".join(", ".join(refused).split()),
        )
        return Image(name for name in image.packages if name not in refused)
    return image
