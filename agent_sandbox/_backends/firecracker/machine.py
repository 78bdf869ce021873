"""One Firecracker process and its microVM, and the launcher that makes them."""

import asyncio
import os
import platform
import signal
import socket
import stat
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from agent_sandbox._backends import host
from agent_sandbox._backends.base import (
    HasBalloon,
    Launcher,
    Machine,
    MachineFailed,
    Pausable,
    Resources,
    Snapshottable,
    SupervisedLimits,
    SwapsVolumes,
)
from agent_sandbox._backends.firecracker import disk, drives, memory
from agent_sandbox._backends.firecracker.api import Api
from agent_sandbox._backends.firecracker.binary import find_binaries
from agent_sandbox._backends.firecracker.confinement import API_SOCKET, LISTENER, best_confinement
from agent_sandbox._backends.firecracker.kernel import find_kernel
from agent_sandbox._backends.layers import LayeredFile
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._images.runtime import INIT
from agent_sandbox._policy import MIB
from agent_sandbox._protocol.byte_stream import ByteStream, SocketStream
from agent_sandbox._protocol.messages import Volume
from agent_sandbox._provision.tools import ToolFailed
from agent_sandbox._supervisor.client import SupervisedProcess, supervisor
from agent_sandbox._supervisor.messages import EnforceDiskLimit

_VSOCK = "vsock"
_DISK = "disk"
_SNAPSHOT_FILES = ("state", memory.NAME)
# Each gap that the balloon makes is a mapping, and a process dies if it has 65,530 of them.
_MAX_MAPPINGS = 10_000
# Each slot's name: that of its drive, and of its file in the jail and in a snapshot.
_VOLUMES = ("inputs", "inputs_1", "inputs_2", "inputs_3")
BOOT_ARGUMENTS = (
    "console=ttyS0 quiet reboot=k panic=-1 pci=off i8042.noaux i8042.nokbd "
    # Huge pages would have a clone copy 2 MiB of the shared snapshot for each byte that it writes.
    "transparent_hugepage=never "
    # Otherwise the balloon would write to each page that it takes, and so to the next snapshot.
    f"init_on_alloc=0 init={INIT} -- vsock"
)


class FirecrackerLauncher(Launcher):
    def __init__(self, root: Path, preload: tuple[str, ...]) -> None:
        self.binaries = find_binaries()
        self.kernel = find_kernel()
        self.last_start_seconds = 0.0
        self.confinement = best_confinement(self.binaries)
        self.root = root
        self.preload = preload
        self.drives = {name: root / name for name in ("root", "placeholder")}
        # A snapshot caches blocks of the drive, which are laid out anew each time it is packed.
        drive_layout = (root / "identity").read_text()
        self.fingerprint = (
            self.binaries.version,
            self.kernel.folder.name,
            BOOT_ARGUMENTS,
            _VOLUMES,
            drive_layout,
            platform.release(),
            host.cpu(),
        )

    def machine(self, resources: Resources) -> Machine:
        return FirecrackerMachine(self, resources)


class FirecrackerMachine(
    Machine, Snapshottable, Pausable, HasBalloon, SupervisedLimits, SwapsVolumes
):
    process: SupervisedProcess
    volume_slots = len(_VOLUMES)
    packs_volumes = True

    def __init__(self, launcher: FirecrackerLauncher, resources: Resources) -> None:
        super().__init__(resources)
        self._launcher = launcher
        # These lie outside the jail, where the VMM cannot swap them.
        self._volumes = {name: self.folder / f"volume-{name}" for name in _VOLUMES}
        self._disk = self.folder / "private-disk"
        self._connection = self._cleanup.enter_context(ExitStack())

    async def start(self, snapshot: Path | None) -> ByteStream:
        self._jail = self._launcher.confinement(self._launcher.binaries, self.folder)
        self._root = self._jail.root
        # Sockets are reached through a descriptor, as their paths may not exceed 107 bytes.
        root_fd = os.open(self._root, os.O_PATH)
        self._cleanup.callback(os.close, root_fd)
        short_root = f"/proc/self/fd/{root_fd}"
        self._listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(f"{short_root}/{LISTENER}")
        self._listener.listen(1)
        self._listener.setblocking(False)
        self._jail.grant_write_access(self._root / LISTENER)
        self._link_files(snapshot)
        version = self._launcher.binaries.version
        self._memory = memory.Memory(self.folder, self.resources.memory_mb * MIB, snapshot, version)
        await run_to_completion(in_thread(self._make_disk, snapshot))

        self.process = supervisor().spawn(
            self._jail.command(), self._root, without_network=self._jail.needs_empty_network
        )
        self._api = Api(f"{short_root}/{API_SOCKET}")
        await self._wait_for_api(f"{short_root}/{API_SOCKET}")
        if snapshot:
            await self._restore()
        else:
            await self._boot()
        return await self._accept_guest()

    async def enforce_limits(self) -> None:
        limit = EnforceDiskLimit(path=str(self._disk), disk_mb=self.resources.disk_mb)
        if not await self.process.enforce(limit):
            raise MachineFailed("it exited")

    def disk_bytes(self) -> int:
        return self._disk.stat().st_blocks * 512

    async def attach_inputs(self, folder: Path) -> Volume:
        return await self.attach_volume(folder, 0)

    async def attach_volume(self, folder: Path, slot: int) -> Volume:
        name = _VOLUMES[slot]
        try:
            size = await run_to_completion(in_thread(drives.pack, folder, self._volumes[name]))
        except ToolFailed as error:
            self._volumes[name].unlink(missing_ok=True)
            raise MachineFailed(str(error)) from None
        os.link(self._volumes[name], self._root / name)
        await self._api.call("PATCH", f"/drives/{name}", drive_id=name, path_on_host=name)
        return Volume(slot=slot, size=size)

    async def detach_volumes(self, slots: Collection[int]) -> None:
        for name in (_VOLUMES[slot] for slot in slots):
            if self._volumes[name].exists():
                drive = {"drive_id": name, "path_on_host": "placeholder"}
                await self._api.call("PATCH", f"/drives/{name}", **drive)
                (self._root / name).unlink(missing_ok=True)
                await in_thread(self._volumes[name].unlink)

    async def snapshot(self, into: Path) -> LayeredFile:
        kind = await in_thread(self._memory.begin_snapshot)
        await self._api.call("PATCH", "/vm", state="Paused")
        # These names differ from the files that it was restored from, which other guests map.
        paths = {"snapshot_path": "next-state", "mem_file_path": "next-memory"}
        await self._api.call("PUT", "/snapshot/create", snapshot_type=kind, **paths)
        return await in_thread(self._take_snapshot_files, into)

    async def continue_after_snapshot(self) -> ByteStream:
        for name in _SNAPSHOT_FILES:
            (self._root / f"next-{name}").unlink(missing_ok=True)
        # A connection that is already waiting came from the code, and not from the guest program.
        with suppress(BlockingIOError):
            while True:
                stale, _ = self._listener.accept()
                stale.close()
        await self._api.call("PATCH", "/vm", state="Resumed")
        return await self._accept_guest()

    async def pause(self) -> None:
        """Use a signal, as the API's pause with no snapshot stops 1.16.1's vsock (its #6100)."""
        await self.process.send_signal(signal.SIGSTOP)

    async def resume(self) -> None:
        await self.process.send_signal(signal.SIGCONT)

    def private_mb(self) -> int:
        return self.process.unbacked_bytes() // MIB

    def can_inflate(self) -> bool:
        mappings = self.process.count_mappings()
        return mappings is not None and mappings < _MAX_MAPPINGS

    async def set_balloon(self, size_mb: int) -> None:
        await self._api.call("PATCH", "/balloon", amount_mib=size_mb)

    def _link_files(self, snapshot: Path | None) -> None:
        """Give the VMM its drives, and either a snapshot or a kernel."""
        files = dict(self._launcher.drives)
        if snapshot is None:
            files |= self._launcher.kernel.files
        else:
            files |= {name: snapshot / name for name in _SNAPSHOT_FILES}
            for name, volume in self._volumes.items():
                if (snapshot / name).exists():
                    os.link(snapshot / name, volume)
                    files[name] = volume
        for name, path in files.items():
            os.link(path, self._root / name)

    def _make_disk(self, snapshot: Path | None) -> None:
        if snapshot is None:
            try:
                disk.create(self._disk, self.resources.disk_mb)
            except ToolFailed as error:
                raise MachineFailed(str(error)) from None
        else:
            disk.restore(snapshot, self._disk, self.resources.disk_mb)
        os.link(self._disk, self._root / _DISK)
        self._jail.grant_write_access(self._disk)

    async def _accept_guest(self) -> ByteStream:
        """A snapshot resets the connection, and the guest dials again."""
        loop = asyncio.get_running_loop()
        guest, _ = await self.while_alive(loop.sock_accept(self._listener))
        self._connection.close()
        return SocketStream(self._connection.enter_context(guest))

    def _take_snapshot_files(self, into: Path) -> LayeredFile:
        """Every clone maps these. They are checked once they are out of the VMM's reach."""
        for name in _SNAPSHOT_FILES:
            taken = into / name
            os.rename(self._root / f"next-{name}", taken)
            status = taken.lstat()
            if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
                raise MachineFailed(f"its snapshot's {name} is not a file of its own")
            os.chown(taken, os.geteuid(), os.getegid())
            os.chmod(taken, 0o444)
        for name, volume in self._volumes.items():
            if volume.exists():
                os.link(volume, into / name)
        layered = self._memory.end_snapshot(into / memory.NAME, into)
        disk.save(self._disk, self.resources.disk_mb, into)
        return layered

    async def _wait_for_api(self, path: str) -> None:
        """On a slow host, polling takes the CPU that the VMM needs, so it starts late and slows."""
        started = time.monotonic()
        polled = False
        await asyncio.sleep(self._launcher.last_start_seconds / 2)
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            while probe.connect_ex(path):
                if self.process.exited.done():
                    raise MachineFailed("it exited")
                await asyncio.sleep(max(0.001, (time.monotonic() - started) / 12))
                polled = True
        # If it was ready at the first look, how long it took is not known.
        self._launcher.last_start_seconds = time.monotonic() - started if polled else 0

    async def _restore(self) -> None:
        await self._api.call(
            "PUT",
            "/snapshot/load",
            snapshot_path="state",
            mem_backend={"backend_type": "File", "backend_path": memory.NAME},
            enable_diff_snapshots=True,
            resume_vm=True,
        )

    async def _boot(self) -> None:
        call = self._api.call
        size = self.resources
        await call(
            "PUT",
            "/machine-config",
            vcpu_count=size.cpus,
            mem_size_mib=size.memory_mb,
            track_dirty_pages=True,
        )
        arguments = f"{BOOT_ARGUMENTS} root" if size.has_root else BOOT_ARGUMENTS
        boot_source = {"kernel_image_path": "vmlinux", "boot_args": arguments}
        if "initrd" in self._launcher.kernel.files:
            boot_source["initrd_path"] = "initrd"
        await call("PUT", "/boot-source", **boot_source)
        for drive, path in ({"root": "root"} | dict.fromkeys(_VOLUMES, "placeholder")).items():
            access = {"is_root_device": drive == "root", "is_read_only": True}
            await call("PUT", f"/drives/{drive}", drive_id=drive, path_on_host=path, **access)
        writable = {"is_root_device": False, "is_read_only": False}
        await call("PUT", f"/drives/{_DISK}", drive_id=_DISK, path_on_host=_DISK, **writable)
        await call("PUT", "/vsock", guest_cid=3, uds_path=_VSOCK)
        await call("PUT", "/balloon", amount_mib=0, deflate_on_oom=True)
        await call("PUT", "/actions", action_type="InstanceStart")
