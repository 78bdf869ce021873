"""Decides which backend a sandbox gets, and keeps one template for each image and size."""

import asyncio
import logging
import os
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from agent_sandbox._backends.base import Backend, Resources
from agent_sandbox._backends.capabilities import Capability, needed_by, require_isolation
from agent_sandbox._backends.registry import automatic_backend_names, backend_named, backend_names
from agent_sandbox._bridge import after_fork, in_background, in_thread
from agent_sandbox._cache import cache
from agent_sandbox._client.guest import Guest
from agent_sandbox._errors import BackendUnavailableError, InvalidArgumentError
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Isolation, Policy, disk_in_memory_mb
from agent_sandbox._supervisor.client import host_is_exiting
from agent_sandbox._templates import probe_cache
from agent_sandbox._templates.failures import BootFailed, cannot_start, with_retries
from agent_sandbox._templates.template import Template, build_template
from agent_sandbox._warnings import warn_once

logger = logging.getLogger("agent_sandbox")

_VARIABLE = "AGENT_SANDBOX_BACKEND"


@dataclass(frozen=True)
class TemplateKey:
    """All that is fixed before a guest is configured. Sandboxes with one key share a snapshot."""

    backends: tuple[str, ...]
    min_isolation: Isolation | None
    needs: tuple[Capability, ...]
    image: Image
    resources: Resources
    variable_values: tuple[str | None, ...]
    warns_of_shared_kernel: bool
    """Whether the caller asked for `auto`, and may get a shared kernel."""

    @classmethod
    def of(cls, backend: str, image: Image, policy: Policy) -> Self:
        return cls._among(candidates(backend), image, policy, is_automatic=backend == "auto")

    @classmethod
    def on_node(cls, image: Image, policy: Policy) -> Self:
        """As `auto`, for a guest that this host runs for a caller elsewhere."""
        automatic = automatic_backend_names()
        names = candidates("auto")
        if names == ("ray",):
            # A node often inherits its caller's variables, and must not pass the guest on again.
            names = automatic
        for name in names:
            # The caller sets the other limits later, which only a restored guest allows.
            if Capability.SNAPSHOTS not in backend_named(name).capabilities:
                raise BackendUnavailableError(
                    f"a node runs guests on Firecracker or gVisor, and this one would use {name}. "
                    f"Use a Linux node, and unset {_VARIABLE} there."
                )
        return cls._among(names, image, policy, is_automatic=True)

    @classmethod
    def _among(
        cls, names: tuple[str, ...], image: Image, policy: Policy, *, is_automatic: bool
    ) -> Self:
        resources = Resources.of(policy)
        variables = list(probe_cache.COMMON_VARIABLES)
        warns = False
        for candidate in map(backend_named, names):
            warns |= is_automatic and candidate.isolation in (None, "shared-kernel")
            variables += candidate.variables
            if Capability.SNAPSHOTS not in candidate.capabilities:
                # Every limit is then fixed at the start, so a warm guest suits fewer policies.
                resources = replace(resources, max_processes=policy.max_processes)
            if Capability.REAL_DISK not in candidate.capabilities:
                resources = replace(resources, disk_mb=disk_in_memory_mb(policy))
        values = tuple(map(os.environ.get, variables))
        return cls(names, policy.min_isolation, needed_by(policy), image, resources, values, warns)


def candidates(backend: str) -> tuple[str, ...]:
    """The names of the backends to try, in order."""
    if backend != "auto":
        return (backend,)
    chosen = os.environ.get(_VARIABLE) or "auto"
    if chosen == "auto":
        return automatic_backend_names()
    if chosen not in backend_names():
        raise InvalidArgumentError(
            f"AGENT_SANDBOX_BACKEND is {chosen!r}. Set it to one of {', '.join(backend_names())}, "
            "or unset it."
        )
    return (chosen,)


def has_real_disk(backend: str) -> bool:
    choices = map(backend_named, candidates(backend))
    return all(Capability.REAL_DISK in choice.capabilities for choice in choices)


def disk_mb_on(backend: str, policy: Policy) -> int:
    return policy.disk_mb if has_real_disk(backend) else disk_in_memory_mb(policy)


_templates: dict[TemplateKey, asyncio.Task[Template]] = {}
after_fork(_templates.clear)


async def template_for(key: TemplateKey) -> Template:
    """Callers share one build, which goes on if they give up: the next caller will want it."""
    task = _templates.get(key)
    if task is None or _has_failed(task):
        task = in_background(_choose_and_build(key))
        _templates[key] = task
    if task.done():
        return task.result()
    return await asyncio.shield(task)


async def restore(key: TemplateKey) -> tuple[Template, Guest]:
    """A new guest. A template that turns out to be unusable is replaced."""
    template = await template_for(key)
    try:
        return template, await _start_guest(template, key)
    except (BootFailed, FileNotFoundError) as error:
        if host_is_exiting():
            # That, and not the snapshot, is what ended the guest.
            raise BackendUnavailableError(f"The program is exiting: {error}") from None
        _discard(template, key, error)
    template = await template_for(key)
    try:
        return template, await _start_guest(template, key)
    except BootFailed as error:
        raise cannot_start(template.backend, error) from None


def _has_failed(task: asyncio.Task[Template]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)


async def _start_guest(template: Template, key: TemplateKey) -> Guest:
    try:
        guest = await template.restore()
    except BootFailed:
        raise
    except BackendUnavailableError as error:
        raise cannot_start(template.backend, error) from None
    try:
        require_isolation(template.isolation_of(guest), key.min_isolation)
    except BackendUnavailableError as error:
        await guest.close()
        raise cannot_start(template.backend, error) from None
    if key.warns_of_shared_kernel and template.isolation_of(guest) == "shared-kernel":
        _warn_of_shared_kernel(template.backend)
    return guest


def _warn_of_shared_kernel(backend: Backend) -> None:
    if sys.platform == "linux":
        whose = f"this host's kernel, because {_VARIABLE} chooses that backend"
    else:
        whose = "the kernel of the engine's virtual machine"
    warn_once(
        f"Using {backend.name} (shared-kernel): sandboxes share {whose}. One bug in that kernel "
        f'lets code out of its sandbox. Pass backend="{backend.name}" to accept that, or set the '
        "policy's min_isolation to refuse it."
    )


def _discard(template: Template, key: TemplateKey, error: Exception) -> None:
    was_pruned = not all(build.exists for build in template.builds)
    broken_snapshot = None if was_pruned else template.snapshot
    if broken_snapshot is not None:
        logger.warning("A cached snapshot is unusable, so it is made again: %s", error)
    task = _templates.get(key)
    if task is None or not task.done() or _has_failed(task) or task.result() is not template:
        # Another caller has already replaced it.
        return
    del _templates[key]
    if broken_snapshot is not None:
        cache.discard(broken_snapshot)


async def _choose_and_build(key: TemplateKey) -> Template:
    failures: list[BackendUnavailableError] = []
    for name in key.backends:
        backend = backend_named(name)
        try:
            await in_thread(_check_usable, backend, key)
            template = await _build(backend, key)
        except BackendUnavailableError as error:
            failures.append(cannot_start(backend, error))
            is_fault = isinstance(error, BootFailed) and _is_probed(backend)
            if is_fault and probe_cache.has_booted(backend):
                # It has worked here, so this is a fault to report and not to step around.
                break
        else:
            if failures:
                warn_once(f"Using {backend.title} ({backend.isolation}). {failures[0]}")
            return template
    if len(failures) == 1:
        raise failures[0]
    lines = [str(failure) for failure in failures]
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        lines.append('This is a pod, so backend="kubernetes" can give each sandbox a pod too.')
    raise BackendUnavailableError("\n".join(lines))


def _is_probed(backend: Backend) -> bool:
    """Only a backend that `auto` may step past needs its boots remembered."""
    automatic = automatic_backend_names()
    return len(automatic) > 1 and backend.name in automatic


def _check_usable(backend: Backend, key: TemplateKey) -> None:
    """Rule a backend out without building anything. Blocks."""
    if backend.isolation is not None:
        require_isolation(backend.isolation, key.min_isolation)
    backend.check_host()
    backend.capabilities_here().require(key.needs)
    has_fallback = backend.name != key.backends[-1]
    if has_fallback and (failure := probe_cache.recent_failure(backend, key.resources)):
        raise BackendUnavailableError(failure)


async def _build(backend: Backend, key: TemplateKey) -> Template:
    loop = asyncio.get_running_loop()
    build = partial(build_template, backend, key.image, key.resources, key.min_isolation, loop)
    try:
        template = await with_retries(partial(in_thread, build))
    except BootFailed as error:
        if _is_probed(backend):
            await in_thread(probe_cache.record_failure, backend, key.resources, error.summary)
        raise
    if _is_probed(backend):
        await in_thread(probe_cache.record_boot, backend)
    return template
