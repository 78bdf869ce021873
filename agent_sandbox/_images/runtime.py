"""The guest program and a fresh /etc: the part of every image that is this library's own."""

import hashlib
from pathlib import Path

from agent_sandbox._images.tree import MERGED_INTO_USR, STDLIB, Tree

INIT = "/sbin/sandbox-init"
_HOME = "/usr/local/lib/sandbox"
_PACKAGE = Path(__file__).parent.parent
_MOUNT_POINTS = ("dev", "proc", "sys", "run", "tmp", "workspace", "outputs", "inputs")
_START = f"""#!/usr/local/bin/python -IS
import runpy, sys
sys.path.insert(0, "{_HOME}")
runpy.run_module("agent_sandbox._guest", run_name="__main__")
"""


def runtime_folder() -> Path:
    """A wheel holds it inside the package; a checkout has it alongside."""
    packaged = _PACKAGE / "_guest"
    return packaged if packaged.is_dir() else _PACKAGE.parent / "runtime"


def recipes_digest(*modules: str) -> str:
    """For a layer's key, so that a release that builds it differently builds it again."""
    files = [Path(__file__).with_name(f"{name}.py") for name in ("tree", *modules)]
    if "recipes" in modules:
        files += sorted(runtime_folder().glob("recipes/r/*"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def runtime_files() -> dict[str, bytes]:
    """Each guest path and its content."""
    import certifi

    files = {
        f"{_HOME}/agent_sandbox/__init__.py": b"",
        f"{STDLIB}/sitecustomize.py": (runtime_folder() / "recipes/sitecustomize.py").read_bytes(),
        "/etc/ssl/certs/ca-certificates.crt": Path(certifi.where()).read_bytes(),
        INIT: _START.encode(),
    }
    for source, place in {
        runtime_folder(): f"{_HOME}/agent_sandbox/_guest",
        _PACKAGE / "_channel": f"{_HOME}/agent_sandbox/_channel",
        runtime_folder() / "recipes/etc": "/etc",
    }.items():
        for path in sorted(source.rglob("*")):
            relative = path.relative_to(source)
            if not {"__pycache__", "recipes"} & set(relative.parts) and path.is_file():
                files[f"{place}/{relative}"] = path.read_bytes()
    return files


def fingerprint(files: dict[str, bytes]) -> list[tuple[str, str]]:
    return [(path, hashlib.sha256(content).hexdigest()) for path, content in files.items()]


def add_runtime(tree: Tree, files: dict[str, bytes]) -> None:
    for path, content in files.items():
        tree.write(path, content, executable=path == INIT)
    tree.compile(_HOME)
    tree.link("/etc/mtab", "/proc/self/mounts")
    tree.link("/var/tmp", "/tmp")
    for name in _MOUNT_POINTS:
        (tree.root / name).mkdir()
    for name in MERGED_INTO_USR:
        (tree.root / name).symlink_to(f"usr/{name}")
