"""Boot once, restore many: the snapshot that every sandbox of one image and size starts from.

A backend without snapshots has a template too, from which each guest starts afresh.
"""

import asyncio
import shutil
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from pathlib import Path

from agent_sandbox._backends.base import (
    Backend,
    Launcher,
    Resources,
    Snapshottable,
    SupervisedLimits,
)
from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._bridge import in_thread
from agent_sandbox._cache.cache import cached, check, digest, progress
from agent_sandbox._cache.pins import BuiltEntry, Pin, was_deleted
from agent_sandbox._cache.pruning import building
from agent_sandbox._client.calls import Call
from agent_sandbox._client.deadlines import (
    ANSWER_SECONDS,
    PRELOAD_SECONDS,
    SNAPSHOT_SECONDS,
    START_SECONDS,
    deadline,
)
from agent_sandbox._client.guest import Guest, OnStream
from agent_sandbox._errors import BackendUnavailableError, ImageError, SandboxLostError
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Isolation, Policy
from agent_sandbox._protocol.messages import Ping, Preload, RunCode
from agent_sandbox._templates.failures import START_FAILURES, explain_start_failure, with_retries

# Whatever the first calls would load, open or specialise is in the snapshot after this many.
_WARM_UP_CALLS = 20
CACHE_DELETED = "its files were deleted from the host's cache"


@dataclass(frozen=True, eq=False)
class Template:
    backend: Backend
    launcher: Launcher
    resources: Resources
    snapshot: Path | None
    """None where the backend has no snapshots, and each guest starts afresh."""
    builds: tuple[BuiltEntry, ...]
    """Its entries in the cache. A guest pins them; while there is none, they may be pruned."""
    base: Path | None = None
    """The cached snapshot that its guests descend from. A checkpoint holds what differs from it."""

    async def restore(self, on_stream: OnStream = None) -> Guest:
        """A guest that has its limits, but none of a sandbox's other settings."""
        pin = Pin(self.builds)
        try:
            guest = await with_retries(partial(self._start_guest, on_stream))
        except BaseException:
            pin.release()
            raise
        guest.machine.process.exited.add_done_callback(lambda _: pin.release())
        return guest

    def isolation_of(self, guest: Guest) -> Isolation:
        return guest.machine.isolation or self.backend.isolation or "shared-kernel"

    def root_was_deleted(self) -> bool:
        """Ask only while one of its guests runs. It costs one system call."""
        if self._root_build is not None:
            return was_deleted(self._root_build)
        return self.launcher.root is not None and not self.launcher.root.exists()

    def end_if_deleted(self, guest: Guest) -> None:
        """A guest without its files fails as if the code were wrong. A microVM holds them open."""
        if self.backend.isolation != "microvm" and self.root_was_deleted():
            guest.channel.abort(CACHE_DELETED)

    @cached_property
    def _root_build(self) -> BuiltEntry | None:
        root = self.launcher.root
        holders = (build for build in self.builds if root and root.is_relative_to(build.path))
        return next(holders, None)

    async def _start_guest(self, on_stream: OnStream) -> Guest:
        machine = self.launcher.machine(self.resources)
        try:
            guest = await Guest.start(machine, self.snapshot, on_stream)
            try:
                if self.snapshot is None:
                    await _finish_booting(guest, self.launcher.preload, warm_up_calls=0)
                elif isinstance(machine, SupervisedLimits):
                    await guest.ask(Ping())
                    await machine.enforce_limits()
            except BaseException:
                await guest.close()
                raise
        except START_FAILURES as error:
            is_restore = self.snapshot is not None
            what = "restoring its snapshot failed" if is_restore else "a guest did not start"
            raise await explain_start_failure(
                error, machine, what, has_worked_before=is_restore
            ) from None
        return guest


def build_template(
    backend: Backend,
    image: Image,
    resources: Resources,
    min_isolation: Isolation | None,
    loop: asyncio.AbstractEventLoop,
) -> Template:
    """Blocks, so it runs on a worker thread. Only the boot itself goes back to the core loop."""
    with building() as pin:
        try:
            # This comes first, since the image is slow to build and of no use without it.
            backend.provision()
            launcher = backend.prepare(image, min_isolation)
            if (root := launcher.root) is not None:
                check(build.path for build in pin.builds if root.is_relative_to(build.path))
            snapshot = None
            if Capability.SNAPSHOTS in backend.capabilities:
                snapshot = _cached_snapshot(backend, launcher, resources, loop)
        except (BackendUnavailableError, ValueError):
            check([build.path for build in pin.builds], thoroughly=True)
            raise
        return Template(backend, launcher, resources, snapshot, tuple(pin.builds), snapshot)


def _cached_snapshot(
    backend: Backend, launcher: Launcher, resources: Resources, loop: asyncio.AbstractEventLoop
) -> Path:
    def boot(entry: Path) -> None:
        size = f"{resources.cpus} CPU, {resources.memory_mb} MiB"
        progress(f"Booting the image once on {backend.title} ({size}), to snapshot it")
        work = _boot_and_snapshot(launcher, resources, entry)
        asyncio.run_coroutine_threadsafe(work, loop).result()

    contents = (launcher.preload, astuple(resources))
    return cached("snapshots", digest(backend.name, launcher.fingerprint, contents), boot)


async def _boot_and_snapshot(launcher: Launcher, resources: Resources, into: Path) -> None:
    machine = launcher.machine(resources)
    guest = None
    try:
        guest = await Guest.start(machine, None)
        await _finish_booting(guest, launcher.preload, warm_up_calls=_WARM_UP_CALLS)
        async with deadline(ANSWER_SECONDS):
            await guest.channel.quiesce()
        assert isinstance(machine, Snapshottable)
        async with deadline(SNAPSHOT_SECONDS):
            if layered := await machine.snapshot(into):
                await in_thread(layered.write_into, into)
                await in_thread(shutil.rmtree, layered.folder)
    except START_FAILURES as error:
        raise await explain_start_failure(error, machine, "a guest did not boot") from None
    finally:
        await (guest or machine).close()


async def _finish_booting(
    guest: Guest, modules: tuple[str, ...] | None, warm_up_calls: int
) -> None:
    await guest.ask(Ping(), seconds=START_SECONDS)
    if isinstance(guest.machine, SupervisedLimits):
        await guest.machine.enforce_limits()
    if modules is None:
        return
    memory_mb = guest.machine.resources.memory_mb
    policy = Policy(memory_mb=memory_mb, max_output_bytes=1000)
    problem = await _preload(guest, modules)
    if not problem:
        problem = await run_trivial_calls(guest, policy, warm_up_calls)
    if problem:
        raise ImageError(
            f"The image does not start in {memory_mb} MiB: {problem[:1100]!r}. "
            "Check its `packages` and `preload`, or raise memory_mb."
        )


async def _preload(guest: Guest, modules: tuple[str, ...]) -> str | None:
    """Returns what went wrong, if anything did."""
    request = Preload(modules=list(modules))
    try:
        reply = await guest.ask(request, seconds=PRELOAD_SECONDS)
    except SandboxLostError:
        return guest.loss_reason
    return reply.problem


async def run_trivial_calls(guest: Guest, policy: Policy, count: int) -> str | None:
    """Warm up the path of a call. Returns what went wrong, if anything did."""
    for _ in range(count):
        call = Call(policy)
        await call.run(guest, RunCode(language="python", code="1", timeout=START_SECONDS))
        result = call.result()
        if not result.ok:
            return result.text or str(result.error)
    return None
