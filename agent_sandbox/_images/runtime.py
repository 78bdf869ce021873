"""The files that this library adds to every image: the guest program and a fresh /etc."""

import hashlib
from pathlib import Path

from agent_sandbox._images.tree import MERGED_INTO_USR, STDLIB, Tree

INIT = "/sbin/sandbox-init"
_HOME = "/usr/local/lib/sandbox"
_PACKAGE = Path(__file__).parent.parent
MOUNT_POINTS = ("dev", "proc", "sys", "run", "tmp", "workspace", "outputs", "inputs")
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
LINKS = {"/etc/mtab": "/proc/self/mounts", "/var/tmp": "/tmp"}
_START = """#!{python} -IS
import runpy, sys
sys.path.insert(0, "{home}")
sys.modules["ssl"] = None  # asyncio would load it, into the memory of every guest
runpy.run_module("agent_sandbox._guest", run_name="__main__")
"""


def runtime_folder() -> Path:
    """Find the guest program: inside the package in a wheel, and beside it in a checkout."""
    packaged = _PACKAGE / "_guest"
    return packaged if packaged.is_dir() else _PACKAGE.parent / "runtime"


def recipes_digest(*modules: str) -> str:
    """Hash the source of the modules that build a layer, so that changing them rebuilds it."""
    files = [Path(__file__).parent / f"{name}.py" for name in ("tree", *modules)]
    if "recipes" in modules:
        files += sorted(runtime_folder().glob("recipes/r/*"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def runtime_files() -> dict[str, bytes]:
    """Map each guest path to its content, for an image that is made from the host."""
    customize = (runtime_folder() / "recipes/sitecustomize.py").read_bytes()
    program = program_files(_HOME, "/usr/local/bin/python")
    return {f"{STDLIB}/sitecustomize.py": customize} | program | etc_files()


def program_files(home: str, python: str) -> dict[str, bytes]:
    return {
        INIT: _START.format(home=home, python=python).encode(),
        f"{home}/agent_sandbox/__init__.py": b"",
        **_files_in(runtime_folder(), f"{home}/agent_sandbox/_guest"),
        **_files_in(_PACKAGE / "_protocol", f"{home}/agent_sandbox/_protocol"),
    }


def etc_files() -> dict[str, bytes]:
    import certifi

    certificates = {CERTIFICATES: Path(certifi.where()).read_bytes()}
    return certificates | _files_in(runtime_folder() / "recipes/etc", "/etc")


def _files_in(source: Path, place: str) -> dict[str, bytes]:
    files = {}
    for path in sorted(source.rglob("*")):
        relative = path.relative_to(source)
        if not {"__pycache__", "recipes"} & set(relative.parts) and path.is_file():
            files[f"{place}/{relative.as_posix()}"] = path.read_bytes()
    return files


def fingerprint(files: dict[str, bytes]) -> list[tuple[str, str]]:
    return [(path, hashlib.sha256(content).hexdigest()) for path, content in files.items()]


def add_runtime(tree: Tree, files: dict[str, bytes]) -> None:
    for path, content in files.items():
        tree.write(path, content, executable=path == INIT)
    tree.compile(_HOME)
    for path, target in LINKS.items():
        tree.link(path, target)
    for name in MOUNT_POINTS:
        (tree.root / name).mkdir()
    for name in MERGED_INTO_USR:
        (tree.root / name).symlink_to(f"usr/{name}")
