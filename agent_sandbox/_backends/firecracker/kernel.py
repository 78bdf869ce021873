"""Finds or fetches the guest's kernel."""

import lzma
import platform
import re
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._backends import host
from agent_sandbox._backends.programs import find_program
from agent_sandbox._cache.cache import cached, digest, file_fingerprints
from agent_sandbox._images.runtime import runtime_folder
from agent_sandbox._provision import debian
from agent_sandbox._provision.downloads import Download
from agent_sandbox._provision.tools import ToolFailed, run_tool

UPSTREAM = {
    machine: Download(
        f"https://s3.amazonaws.com/spec.ccfc.min/firecracker-ci/v1.15/{machine}/vmlinux-6.1.155",
        "sha256",
        sha256,
    )
    for machine, sha256 in {
        "x86_64": "e20e46d0c36c55c0d1014eb20576171b3f3d922260d9f792017aeff53af3d4f2",
        "aarch64": "e3544b10603acbf3db492cb52e000d22ba202cb4b63b9add027565683e11c591",
    }.items()
}
_VARIABLE = "AGENT_SANDBOX_KERNEL"
_DRIVERS = ("virtio_mmio", "virtio_blk", "virtio_balloon", "vmw_vsock_virtio_transport", "overlay")
_SUFFIX_BY_MAGIC = {b"\x28\xb5": ".zst", b"\xfd\x37": ".xz", b"\x1f\x8b": ".gz"}


@dataclass(frozen=True)
class Kernel:
    folder: Path

    @property
    def files(self) -> dict[str, Path]:
        paths = (self.folder / "vmlinux", self.folder / "initrd")
        return {path.name: path for path in paths if path.exists()}

    @property
    def origin(self) -> str:
        return (self.folder / "origin").read_text()


def find_kernel() -> Kernel:
    init = (runtime_folder() / "recipes/initrd-init.sh").read_text()
    return find_program(
        _VARIABLE,
        [],
        _adopt,
        [
            lambda: Kernel(cached("kernels", digest("debian", init, _DRIVERS), _from_debian)),
            _from_upstream,
        ],
        missing="no guest kernel can be fetched",
        remedy=f"Set {_VARIABLE} to a `vmlinux` that has virtio block, virtio vsock, ext4 and "
        "overlayfs built in.",
    )


def _adopt(kernel: Path) -> Kernel:
    def copy(entry: Path) -> None:
        shutil.copyfile(kernel, entry / "vmlinux")
        _check_and_record(entry, str(kernel))

    return Kernel(cached("kernels", digest(file_fingerprints([kernel])), copy))


def _from_upstream() -> Kernel:
    download = host.download_for_this_cpu(UPSTREAM)

    def fetch(entry: Path) -> None:
        download.save(entry / "vmlinux")
        _check_and_record(entry, download.url)

    return Kernel(cached("kernels", digest(download.digest), fetch))


def _is_arm() -> bool:
    return platform.machine() == "aarch64"


def _from_debian(entry: Path) -> None:
    package_tree = entry / "package"
    # Bookworm's default is 6.1; it also has 6.12, which reseeds itself after a restore.
    series = "6.12-" if debian.codename() == "bookworm" else ""
    flavour = "arm64" if _is_arm() else "amd64"
    with debian.archive() as archive:
        depends = archive.dependencies(f"linux-image-{series}cloud-{flavour}")
        packages = [name for name in depends if name.startswith("linux-image-")]
        if not packages:
            raise ToolFailed("Debian's archive has no cloud kernel")
        archive.unpack(packages[0], package_tree)
        archive.unpack("busybox-static", package_tree)
    # On ARM, Firecracker loads the boot image as it is.
    extract = shutil.copyfile if _is_arm() else _extract_elf
    extract(next(package_tree.rglob("vmlinuz*")), entry / "vmlinux")
    (entry / "initrd").write_bytes(_initrd(package_tree))
    shutil.rmtree(package_tree)
    _check_and_record(entry, f"Debian's {packages[0]}")


def _extract_elf(boot_image: Path, elf: Path) -> None:
    """Firecracker loads a plain ELF, which x86's boot protocol keeps as a compressed payload."""
    image = boot_image.read_bytes()
    setup_sectors = image[0x1F1] + 1
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = setup_sectors * 512 + offset
    suffix = _SUFFIX_BY_MAGIC.get(image[start : start + 2])
    if suffix is None:
        raise ToolFailed(f"{boot_image.name} is compressed in an unknown way")
    packed = boot_image.with_name(f"payload{suffix}")
    if suffix != ".gz":
        length -= 4  # The unpacked size follows the payload. Only in gzip is it part of the format.
    packed.write_bytes(image[start : start + length])
    # apt can unpack zstd wherever it is installed, which Python cannot before 3.14.
    elf.write_bytes(run_tool("/usr/lib/apt/apt-helper", "cat-file", packed))


def _initrd(package_tree: Path) -> bytes:
    available = {_module_name(path): path for path in package_tree.rglob("*.ko*")}
    in_order: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name not in available or name in in_order:
            return  # It is built in, or has been added already.
        module = available[name].read_bytes()
        if available[name].suffix == ".xz":
            module = lzma.decompress(module)
        for dependency in _module_dependencies(module):
            add(dependency)
        in_order[name] = module

    for driver in _DRIVERS:
        add(driver)
    root = package_tree / "initrd"
    for folder in ("dev", "root"):
        (root / folder).mkdir(parents=True)
    for position, (name, module) in enumerate(in_order.items()):
        (root / f"{position:02}-{name}.ko").write_bytes(module)
    shutil.copy(next(package_tree.rglob("bin/busybox")), root / "busybox")
    shutil.copyfile(runtime_folder() / "recipes/initrd-init.sh", root / "init")
    (root / "init").chmod(0o755)
    names = "\n".join(path.name for path in root.iterdir()).encode()
    return run_tool(root / "busybox", "cpio", "-o", "-H", "newc", cwd=root, feed=names)


def _module_name(path: Path) -> str:
    return path.name.partition(".")[0].replace("-", "_")


def _module_dependencies(module: bytes) -> list[str]:
    if match := re.search(rb"\0depends=([\w,-]*)\0", module):
        return match[1].decode().replace("-", "_").split(",")
    return []


def _check_and_record(entry: Path, origin: str) -> None:
    with (entry / "vmlinux").open("rb") as kernel:
        header = kernel.read(64)
    if _is_arm():
        form = "an `Image`"
        has_that_form = header[56:60] == b"ARM\x64"
    else:
        form = "a `vmlinux`"
        has_that_form = header.startswith(b"\x7fELF")
    if not has_that_form:
        raise ToolFailed(f"{origin} is not an uncompressed kernel ({form})")
    (entry / "origin").write_text(origin)
    for file in entry.iterdir():
        file.chmod(0o444)
