"""Decides which backend a sandbox gets, and remembers the template for each shape."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from agent_sandbox._backends import AUTOMATIC, backend_named, features
from agent_sandbox._backends.base import Backend, Resources
from agent_sandbox._backends.features import Feature
from agent_sandbox._bridge import after_fork, in_background, in_thread
from agent_sandbox._cache import cache
from agent_sandbox._client.guest import Guest
from agent_sandbox._errors import BackendUnavailableError, InvalidArgumentError
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Isolation, Policy, effective_disk_mb
from agent_sandbox._supervisor.client import host_is_exiting
from agent_sandbox._templates.template import BootFailed, Template, build_template

logger = logging.getLogger("agent_sandbox")

_FAILURE_SECONDS = 3600
_VARIABLES = ("AGENT_SANDBOX_HOME", "AGENT_SANDBOX_DOWNLOADS")


@dataclass(frozen=True)
class TemplateKey:
    """All that is settled before a sandbox is claimed. Sandboxes of one shape share a snapshot.

    Without snapshots every limit is settled at the start, so a warm guest suits fewer policies.
    """

    backends: tuple[str, ...]
    min_isolation: Isolation | None
    needs: tuple[Feature, ...]
    image: Image
    resources: Resources
    configuration: tuple[str | None, ...]

    @classmethod
    def of(cls, backend: str, image: Image, policy: Policy) -> "TemplateKey":
        backends = [backend_named(name) for name in candidates(backend)]
        limits = [policy.cpus, policy.memory_mb]
        if any("snapshots" in backend.lacks for backend in backends):
            limits += [effective_disk_mb(policy), policy.max_processes]
        variables = (*_VARIABLES, *(name for backend in backends for name in backend.variables))
        return cls(
            tuple(backend.name for backend in backends),
            policy.min_isolation,
            features.needed_by(policy),
            image,
            Resources(*limits),
            tuple(map(os.environ.get, variables)),
        )


def candidates(backend: str) -> tuple[str, ...]:
    if backend != "auto":
        return (backend,)
    if (chosen := os.environ.get("AGENT_SANDBOX_BACKEND", "")) in ("", "auto"):
        return AUTOMATIC
    if chosen not in AUTOMATIC:
        raise InvalidArgumentError(
            f"AGENT_SANDBOX_BACKEND is {chosen!r}. Set it to {' or '.join(AUTOMATIC)}, or unset it."
        )
    return (chosen,)


_templates: dict[TemplateKey, asyncio.Task[Template]] = {}
_warned: set[str] = set()
after_fork(_templates.clear)


async def template_for(shape: TemplateKey) -> Template:
    """Callers share one build, which carries on if they give up: the next caller will want it."""
    task = _templates.get(shape)
    if task is None or (task.done() and (task.cancelled() or task.exception())):
        core = asyncio.get_running_loop()
        task = _templates[shape] = in_background(in_thread(_choose, shape, core))
    return task.result() if task.done() else await asyncio.shield(task)


async def restore(shape: TemplateKey) -> tuple[Template, Guest]:
    template = await template_for(shape)
    try:
        # A VMM that was merely killed is no reason to throw away what other processes use too.
        with suppress(BootFailed):
            if template.snapshot is not None:
                return await _guest_from(template, shape)
        return await _guest_from(template, shape)
    except (BootFailed, FileNotFoundError) as error:
        if host_is_exiting():  # that, and not the snapshot, is what ended the guest
            raise BackendUnavailableError(f"The program is exiting: {error}") from None
        pruned = not all(build.exists for build in template.builds)
        if broken := None if pruned else template.snapshot:
            logger.warning("A cached snapshot is unusable, so it is made again: %s", error)
    task = _templates.get(shape)
    if task and task.done() and not task.exception() and task.result() is template:
        del _templates[shape]  # unless another caller has already replaced it
        if broken:
            cache.discard(broken)
    template = await template_for(shape)
    try:
        return await _guest_from(template, shape)
    except BootFailed as error:
        raise _cannot_start(template.backend, error) from None


async def _guest_from(template: Template, shape: TemplateKey) -> tuple[Template, Guest]:
    try:
        guest = await template.restore()
        try:
            features.require_isolation(template.isolation_of(guest), shape.min_isolation)
        except BackendUnavailableError:
            await guest.close()
            raise
    except BootFailed:
        raise
    except BackendUnavailableError as error:
        raise _cannot_start(template.backend, error) from None
    return template, guest


def _cannot_start(backend: Backend, error: Exception) -> BackendUnavailableError:
    return BackendUnavailableError(f"{backend.title} cannot start: {error}")


def forget_verdicts() -> None:
    for verdict in cache.section("verdicts").glob("*.failed"):
        verdict.unlink(missing_ok=True)


def _choose(shape: TemplateKey, core: asyncio.AbstractEventLoop) -> Template:
    reasons: list[str] = []
    for name in shape.backends:
        backend = backend_named(name)
        has_fallback = name != shape.backends[-1]
        try:
            if backend.isolation is not None:
                features.require_isolation(backend.isolation, shape.min_isolation)
            backend.check_host()
            features.require(shape.needs, backend.lacks_here())
            template = _build(backend, shape, core, has_fallback)
        except BackendUnavailableError as error:
            reasons.append(f"{backend.title} cannot start: {error}")
            if isinstance(error, BootFailed) and _verdict(backend, shape, "booted").exists():
                break  # it has worked here, so this is a fault to report and not to step around
        else:
            if reasons:
                warn_once(f"Using {backend.title} ({backend.isolation}). {reasons[0]}")
            return template
    raise BackendUnavailableError("\n".join(reasons))


def _build(
    backend: Backend, shape: TemplateKey, core: asyncio.AbstractEventLoop, has_fallback: bool
) -> Template:
    """A boot that fails can take minutes to, so that is remembered for a while."""
    size = shape.resources
    build = partial(build_template, backend, shape.image, size, shape.min_isolation, core)
    if backend.name not in AUTOMATIC:
        return build()
    failed = _verdict(backend, shape, f"{size.cpus}x{size.memory_mb}.failed")
    booted = _verdict(backend, shape, "booted")
    lately = failed.exists() and time.time() - failed.stat().st_mtime < _FAILURE_SECONDS
    if has_fallback and lately and not booted.exists():
        raise BackendUnavailableError(failed.read_text())
    try:
        template = build()
    except BootFailed as error:
        with cache.writing_cache():
            failed.write_text(str(error).partition(" It said:")[0])
        raise
    if not booted.exists():
        with cache.writing_cache():
            booted.touch()
    return template


def _verdict(backend: Backend, shape: TemplateKey, outcome: str) -> Path:
    host_boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    configuration = [os.environ.get(name) for name in (*_VARIABLES, *backend.variables)]
    key = cache.digest(backend.name, configuration, host_boot)
    return cache.section("verdicts") / f"{key}.{outcome}"


def past_warnings() -> list[str]:
    return sorted(_warned)


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        logger.warning("%s", " ".join(message.split()))
