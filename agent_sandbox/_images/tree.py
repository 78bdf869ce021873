"""A root file system under construction."""

import errno
import fnmatch
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from agent_sandbox._errors import ImageError
from agent_sandbox._provision.tools import SYSTEM_PATH, run_tool

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# A free-threaded Python looks for its standard library in a folder whose name ends in "t".
PYTHON_NAME = f"python3.{sys.version_info.minor}{'t' if FREE_THREADED else ''}"
STDLIB = f"/usr/local/{sys.platlibdir}/{PYTHON_NAME}"
SITE_PACKAGES = f"{STDLIB}/site-packages"
# In the guest these are links into /usr, as on every current distribution.
MERGED_INTO_USR = ("bin", "sbin", "lib", "lib64")
_MAX_LINKS = 40
_MAX_DEPTH = 100
_MAX_READ_BYTES = 16 * 1024 * 1024


class Tree:
    """A host folder that is addressed by guest paths.

    Symlinks are followed as the guest would follow them, so no path leads out of the folder.
    """

    def __init__(self, root: Path, *, merged_usr: bool = True) -> None:
        self.root = root
        self._merged_usr = merged_usr

    def resolve(self, guest_path: str | Path) -> Path:
        """Translate a guest path to a host path that contains no symlink."""
        pending = os.fspath(guest_path).split("/")[::-1]
        parts: list[str] = []
        links = 0
        while pending:
            name = pending.pop()
            if name == "..":
                del parts[-1:]
            elif name not in ("", "."):
                parts.append(name)
                target = self._link_at(parts, guest_path)
                if target is not None:
                    links += 1
                    if target.startswith("/"):
                        parts.clear()
                    else:
                        parts.pop()
                    pending += target.split("/")[::-1]
            if links > _MAX_LINKS or len(parts) > _MAX_DEPTH:
                raise ImageError(f"{str(guest_path)!r:.200} in the image is too deep, or a loop.")
        return self.root.joinpath(*parts)

    def real_path(self, guest_path: str) -> str:
        return f"/{self.resolve(guest_path).relative_to(self.root)}"

    def read(self, guest_path: str, limit: int = _MAX_READ_BYTES) -> bytes:
        """Return up to `limit` bytes of a file, or no bytes if it does not exist."""
        path = self._find(guest_path, Path.is_file)
        if path is None:
            return b""
        with path.open("rb") as file:
            return file.read(limit)

    def is_executable(self, guest_path: str) -> bool:
        path = self._find(guest_path, Path.is_file)
        return bool(path and path.stat().st_mode & 0o111)

    def has_folder(self, guest_path: str) -> bool:
        return self._find(guest_path, Path.is_dir) is not None

    def names_in(self, guest_path: str) -> list[str]:
        path = self._find(guest_path, Path.is_dir)
        return sorted(os.listdir(path)) if path else []

    def place(self, guest_path: str | Path) -> Path:
        """Return the host path for a new file, making its folders and removing any old file."""
        path = self._locate(guest_path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise ImageError(
                f"{guest_path} cannot be added to the image, which has a file in place of one of "
                "its folders."
            ) from None
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)  # It may be a hard link to another layer's file.
        return path

    def remove(self, guest_path: str) -> None:
        remove(self._locate(guest_path))

    def _find(self, guest_path: str, is_wanted: Callable[[Path], bool]) -> Path | None:
        with suppress(ImageError, ValueError):  # A symlink loop or invalid path counts as missing.
            path = self.resolve(guest_path)
            if is_wanted(path):
                return path
        return None

    def _locate(self, guest_path: str | Path) -> Path:
        relative = Path("/", os.fspath(guest_path).lstrip("/")).relative_to("/")
        if self._merged_usr and relative.parts[0] in MERGED_INTO_USR:
            relative = "usr" / relative
        return self.resolve(relative.parent) / relative.name

    def _link_at(self, parts: list[str], wanted: str | Path) -> str | None:
        try:
            return os.readlink(os.path.join(self.root, *parts))
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOENT, errno.ENOTDIR):
                return None
            raise ImageError(f"{str(wanted)!r:.200} in the image: {error.strerror}.") from None

    def write(self, guest_path: str, content: str | bytes, *, executable: bool = False) -> None:
        path = self.place(guest_path)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(0o755 if executable else 0o644)

    def link(self, guest_path: str | Path, target: str) -> None:
        self.place(guest_path).symlink_to(target)

    def copy(self, source: Path, guest_path: str | Path | None = None) -> None:
        """Copy a file's content and executable bit, but never its owner or set-uid bit."""
        path = self.place(guest_path or source)
        shutil.copyfile(source, path)
        path.chmod(0o755 if source.stat().st_mode & 0o111 else 0o644)

    def copy_folder(
        self, source: Path, guest_path: str | Path | None = None, *, skip: Sequence[str] = ()
    ) -> None:
        """Copy files and folders, and only those links that stay within the folder."""
        top = source.resolve()
        for folder, folders, files in os.walk(top):
            for names in (folders, files):
                names[:] = [n for n in names if not any(fnmatch.fnmatch(n, p) for p in skip)]
            for path in (Path(folder, name) for name in (*folders, *files)):
                destination = Path(guest_path or source, path.relative_to(top))
                if path.is_symlink():
                    target = path.resolve()
                    if target.is_relative_to(top):
                        self.link(destination, os.path.relpath(target, folder))
                elif path.is_file():
                    self.copy(path, destination)

    def copy_libraries(self, libraries: Mapping[str, Path]) -> None:
        """Put shared libraries where the guest's loader looks for those of any program."""
        folder = system_library_folder()
        for name, path in libraries.items():
            self.copy(path, name if is_loader(name) else folder / os.path.basename(name))

    def merge(self, layer: Path) -> None:
        """Hard-link a cached layer's files into this tree. Both must be trusted."""
        shutil.copytree(
            layer, self.root, symlinks=True, copy_function=_hard_link, dirs_exist_ok=True
        )

    def compile(self, guest_folder: str) -> None:
        """Compile bytecode now, since the guest's root is read-only. No compiled code is run."""
        options = ("-qq", "-j0", "--invalidation-mode=unchecked-hash", "-s", self.root, "-p", "/")
        folder = self.place(guest_folder)
        # Status 1 is for files that are not valid Python, which some packages ship as data.
        run_tool(sys.executable, "-I", "-S", "-m", "compileall", *options, folder, accept=(0, 1))

    def make_world_readable(self) -> None:
        """Undo the host's umask, since the guest's code does not run as the files' owner."""
        run_tool("/bin/chmod", "-R", "u+w,a+rX,go-w", self.root)


def remove(path: Path) -> None:
    """Remove the file, link or folder at `path`, if there is one, without following symlinks."""
    if not path.is_symlink() and path.is_dir():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def shared_libraries(binaries: Iterable[Path]) -> dict[str, Path]:
    """Map each needed library's name (or the loader's path) to the first host file found for it."""
    return _ldd(binaries, os.environ.get("LD_LIBRARY_PATH", ""))


def system_libraries(binaries: Iterable[Path]) -> dict[str, Path]:
    """The same for the system's own programs, which need nothing from LD_LIBRARY_PATH."""
    return _ldd(binaries, "")


def _ldd(binaries: Iterable[Path], search_path: str) -> dict[str, Path]:
    programs = [path for path in dict.fromkeys(binaries) if is_elf(path)]
    environment = {"PATH": SYSTEM_PATH, "LD_LIBRARY_PATH": search_path}
    listing = run_tool("ldd", *programs, env=environment, accept=(0, 1)) if programs else b""
    found: dict[str, Path] = {}
    for name, path in re.findall(r"^\t(?:(\S+) => )?(/.*) \(0x", listing.decode(), re.MULTILINE):
        found.setdefault(name or path, Path(path))
    return found


def system_library_folder() -> Path:
    bash = Path("/bin/bash")
    libc = system_libraries([bash]).get("libc.so.6") if bash.exists() else None
    if libc is None:
        raise ImageError(
            "Images are made with this host's /bin/bash and glibc, and it lacks one of them, as "
            "Alpine and NixOS do. Run the application on another system, or in a container of one."
        )
    return libc.parent


def is_loader(name: str) -> bool:
    """Whether a key of `shared_libraries` is the path of the dynamic loader."""
    return name.startswith("/") and os.path.basename(name).startswith("ld-")


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _hard_link(source: str, destination: str) -> None:
    Path(destination).unlink(missing_ok=True)
    os.link(source, destination, follow_symlinks=False)
