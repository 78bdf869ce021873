"""Checks for KVM, and gathers what a microVM is made of."""

import os
import platform
from pathlib import Path

from agent_sandbox._backends import host
from agent_sandbox._backends.base import Launcher, SnapshotBackend
from agent_sandbox._backends.capabilities import LIMITS, Capabilities, Capability
from agent_sandbox._backends.firecracker import drives
from agent_sandbox._backends.firecracker.binary import find_binaries
from agent_sandbox._backends.firecracker.kernel import find_kernel
from agent_sandbox._cache.cache import cached, digest, progress
from agent_sandbox._errors import BackendUnavailableError, ImageError
from agent_sandbox._images.image import Image
from agent_sandbox._images.rootfs import RootFS, build_rootfs
from agent_sandbox._policy import Isolation
from agent_sandbox._provision.tools import ToolFailed

_PLACEHOLDER_BYTES = 4096


def _new_launcher(root: Path, preload: tuple[str, ...]) -> Launcher:
    # This is imported late, so that a host which falls back to gVisor does not pay for h11.
    from agent_sandbox._backends.firecracker.machine import FirecrackerLauncher

    return FirecrackerLauncher(root, preload)


def _pack_drives(rootfs: RootFS, entry: Path) -> None:
    progress("Packing the image into a drive for Firecracker")
    try:
        drives.pack(rootfs.tree, entry / "root")
    except ToolFailed as error:
        raise ImageError(f"Cannot pack the image into a drive: {error}") from None
    # A drive cannot be added after boot, so this holds the place of the inputs.
    (entry / "placeholder").write_bytes(bytes(_PLACEHOLDER_BYTES))
    (entry / "placeholder").chmod(0o444)
    (entry / "identity").write_text(os.urandom(8).hex())


def _kvm_remedy(device_group: int) -> str:
    """Owning the device holds at once and until a reboot. The group holds from the next login."""
    if host.is_in_container():
        return f"Start the container with `--device /dev/kvm --group-add {device_group}`."
    user = f'"$(id -nu {os.geteuid()})"'
    steps = [f"sudo usermod -aG kvm {user}", f"sudo chown {os.geteuid()} /dev/kvm"]
    if device_group == 0:
        rule = 'KERNEL=="kvm", GROUP="kvm", MODE="0660"'
        add_rule = f"echo '{rule}' | sudo tee /etc/udev/rules.d/65-kvm-group.rules"
        steps = ["sudo groupadd -rf kvm", add_rule, *steps]
    return f"Run `{' && '.join(steps)}`. That holds at once, and after a reboot."


class Firecracker(SnapshotBackend):
    name = "firecracker"
    title = "Firecracker"
    isolation = "microvm"
    capabilities = Capabilities.of(
        *LIMITS,
        Capability.SNAPSHOTS,
        Capability.PAUSE,
        Capability.MOUNTS,
        Capability.ADDRESSES,
        Capability.SHARED_DISK,
        Capability.REAL_DISK,
        Capability.ROOT,
    )
    variables = ("AGENT_SANDBOX_FIRECRACKER", "AGENT_SANDBOX_KERNEL")

    def check_host(self) -> None:
        host.require_linux()
        # Some hosts have a /dev/kvm that opens but never runs a guest, so the CPU is asked first.
        # ARM has no flag for it.
        flags = set(host.cpu().get("flags", "").split())
        if platform.machine() == "x86_64" and not {"vmx", "svm"} & flags:
            raise BackendUnavailableError(
                "the CPU offers no hardware virtualization (no vmx or svm flag). Use a bare-metal "
                "host, or turn on nested virtualization for this one."
            )
        if not os.path.exists("/dev/kvm"):
            raise BackendUnavailableError(
                "there is no /dev/kvm. Load the kvm_intel or kvm_amd module, or on ARM use a "
                "bare-metal host; in a container, pass `--device /dev/kvm`."
            )
        if not os.access("/dev/kvm", os.R_OK | os.W_OK):
            remedy = _kvm_remedy(os.stat("/dev/kvm").st_gid)
            raise BackendUnavailableError(f"this user may not open /dev/kvm. {remedy}")

    def provision(self) -> str:
        binaries, kernel = find_binaries(), find_kernel()
        drives.mke2fs()
        return f"Firecracker {binaries.version} with {kernel.origin}"

    def prepare(self, image: Image, min_isolation: Isolation | None = None) -> Launcher:
        rootfs = build_rootfs(image)
        entry = cached("drives", digest(rootfs.key), lambda entry: _pack_drives(rootfs, entry))
        return _new_launcher(entry, rootfs.preload)

    def snapshot_conditions(self) -> dict[str, str]:
        return {
            "Firecracker's version": str(find_binaries().version),
            "the host's kernel": platform.release(),
            "the processor": digest(host.cpu()),
        }

    def reopen(self, root: Path) -> Launcher:
        return _new_launcher(root, ())


BACKEND = Firecracker()
