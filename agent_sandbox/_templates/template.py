"""Boot once, claim many: the snapshot that every sandbox of one shape is restored from.

A backend without snapshots has a template too, from which each guest starts afresh.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._backends.base import Backend, Launcher, Machine, MachineFailed, Resources
from agent_sandbox._cache.cache import DamageFound, cached, check, digest, progress
from agent_sandbox._cache.pins import Build, Pin
from agent_sandbox._cache.pruning import building
from agent_sandbox._client.calls import Call
from agent_sandbox._client.guest import (
    ANSWER_SECONDS,
    START_SECONDS,
    DeadlineMissed,
    Guest,
    GuestRefused,
    OnStream,
    deadline,
)
from agent_sandbox._errors import (
    BackendUnavailableError,
    ImageError,
    SandboxError,
    SandboxLostError,
)
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Isolation, Policy, effective_disk_mb
from agent_sandbox._protocol.stream import ChannelBroken
from agent_sandbox._provision.tools import disk_full_error

_PRELOAD_SECONDS = 900
SNAPSHOT_SECONDS = 600
_WARM_UP_CALLS = 20
_MAX_REPAIRS = 2  # an image, and then the layer that it is made from
START_FAILURES = (
    *(MachineFailed, TimeoutError, SandboxLostError),
    *(GuestRefused, ChannelBroken, DeadlineMissed),
)


class BootFailed(BackendUnavailableError):
    """The backend had all that it needs, and still no guest came up."""


@dataclass(frozen=True, eq=False)
class Template:
    backend: Backend
    launcher: Launcher
    resources: Resources
    snapshot: Path | None
    """None where the backend has no snapshots, and each guest starts afresh."""
    builds: tuple[Build, ...]
    """Its entries in the cache. A guest holds them; while there is none, they may be pruned."""

    async def restore(self, on_stream: OnStream = None) -> Guest:
        """A guest that nobody has claimed. It has its limits, but none of a sandbox's settings."""
        hold = Pin(self.builds)
        try:
            guest = await self._restore(on_stream)
        except BaseException:
            hold.release()
            raise
        guest.machine.process.exited.add_done_callback(lambda _: hold.release())
        return guest

    async def _restore(self, on_stream: OnStream) -> Guest:
        machine = self.launcher.machine(self.resources)
        try:
            guest = await Guest.start(machine, self.snapshot, on_stream)
            try:
                if self.snapshot is None:
                    await _make_ready(guest, self.launcher.preload, warm_up_calls=0)
                elif machine.needs_limits_held:
                    await guest.ask("ping")
                    await machine.hold_limits()
            except BaseException:
                await guest.close()
                raise
        except START_FAILURES as error:
            what = "restoring its snapshot failed" if self.snapshot else "a guest did not start"
            raise await explained(error, machine, what) from None
        return guest

    def isolation_of(self, guest: Guest) -> Isolation:
        return guest.machine.isolation or self.backend.isolation or "shared-kernel"


def build_template(
    backend: Backend,
    image: Image,
    resources: Resources,
    least: Isolation | None,
    core: asyncio.AbstractEventLoop,
) -> Template:
    """Blocks, so it runs on a worker thread; only the boot itself goes back to the core loop."""

    def attempt() -> Template:
        with building() as hold:
            try:
                launcher, snapshot = _build(backend, image, resources, least, core, hold)
            except (BackendUnavailableError, ValueError):
                check([build.path for build in hold.builds], thoroughly=True)
                raise
            return Template(backend, launcher, resources, snapshot, tuple(hold.builds))

    for _ in range(_MAX_REPAIRS):
        with suppress(DamageFound):
            return attempt()
    return attempt()


def _build(
    backend: Backend,
    image: Image,
    resources: Resources,
    least: Isolation | None,
    core: asyncio.AbstractEventLoop,
    hold: Pin,
) -> tuple[Launcher, Path | None]:
    backend.provision()  # before the image, which is slow to build and of no use without it
    launcher = backend.prepare(image, least)
    if root := getattr(launcher, "root", None):
        check(build.path for build in hold.builds if root.is_relative_to(build.path))
    if "snapshots" in backend.lacks:
        return launcher, None

    def boot(entry: Path) -> None:
        size = f"{resources.cpus} CPU, {resources.memory_mb} MiB"
        progress(f"Booting the image once on {backend.title} ({size}), to snapshot it")
        work = _boot_and_snapshot(launcher, resources, entry)
        asyncio.run_coroutine_threadsafe(work, core).result()

    shape = (launcher.preload, resources.cpus, resources.memory_mb)
    key = digest(backend.name, launcher.fingerprint, shape)
    return launcher, cached("snapshots", key, boot)


async def _boot_and_snapshot(launcher: Launcher, resources: Resources, into: Path) -> None:
    machine, guest = launcher.machine(resources), None
    try:
        guest = await Guest.start(machine, None)
        await _make_ready(guest, launcher.preload, warm_up_calls=_WARM_UP_CALLS)
        async with deadline(ANSWER_SECONDS):
            await guest.channel.quiesce()
        async with deadline(SNAPSHOT_SECONDS):
            await machine.snapshot(into)
    except START_FAILURES as error:
        raise await explained(error, machine, "a guest did not boot") from None
    finally:
        await (guest or machine).close()


async def _make_ready(guest: Guest, modules: tuple[str, ...] | None, warm_up_calls: int) -> None:
    await guest.ask("ping", seconds=START_SECONDS)
    await guest.machine.hold_limits()
    if modules is None:
        return
    memory_mb = guest.machine.resources.memory_mb
    policy = Policy(memory_mb=memory_mb, max_output_bytes=1000)
    try:
        reply = await guest.ask(
            "preload", seconds=_PRELOAD_SECONDS, modules=modules, disk_mb=effective_disk_mb(policy)
        )
        problem = reply.get("problem")
    except SandboxLostError:
        problem = guest.why_lost
    # Whatever the first calls would load, open or specialise is in the snapshot after these.
    for _ in range(0 if problem else warm_up_calls):
        call = Call(policy, START_SECONDS, None)
        await call.run(guest, "run_code", None, language="python", code="1")
        if (outcome := call.outcome())["status"] != "ok":
            problem = outcome["text"] or outcome["error"]
            break
    if problem:
        raise ImageError(
            f"The image does not start in {memory_mb} MiB: {str(problem)[:1100]!r}. "
            "Check its `packages` and `preload`, or raise memory_mb."
        )


async def explained(error: BaseException, machine: Machine, what: str) -> SandboxError:
    said = await machine.close_and_read_log()
    cause = "it did not answer in time"
    if isinstance(error, MachineFailed | GuestRefused | ChannelBroken):
        cause = str(error)
    elif isinstance(error, SandboxLostError):
        cause = error._reason or str(error)
    return disk_full_error(f"{cause} {said}") or BootFailed(
        f"{what} ({cause}). Run `agent-sandbox doctor`." + (f" It said: {said}" if said else "")
    )
