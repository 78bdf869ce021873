"""Runs a case on the host, and keeps its output."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from case import Case

CACHE = Path(__file__).resolve().parents[2] / ".cache/failures"
_TYPESCRIPT = "typescript@5.9.3"
_TYPESCRIPT_FOLDER = CACHE / _TYPESCRIPT
_TYPESCRIPT_PROGRAMS = _TYPESCRIPT_FOLDER / "node_modules/.bin"
_PROGRAMS = ("bash", "gcc", "g++", "make", "cargo", "node", "npm")
_MODULES = ("pytest", "pip", "setuptools", "pandas")
# A run inherits only what finds the tools, so the caller's settings do not shape its output.
_INHERITED = ("HOME", "CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "LD_LIBRARY_PATH")
_SETTINGS = {
    "LANG": "C.UTF-8",
    "CARGO_BUILD_JOBS": "1",
    "CARGO_NET_OFFLINE": "true",
    "RUSTUP_AUTO_INSTALL": "0",
    "RUST_TEST_THREADS": "1",
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_CACHE_DIR": "1",
    "PIP_NO_INDEX": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONHASHSEED": "0",
    "npm_config_audit": "false",
    "npm_config_fund": "false",
    "npm_config_offline": "true",
    "npm_config_update_notifier": "false",
    "npm_config_userconfig": os.devnull,
}


class UnfitError(Exception):
    """A run is not the long, labelled failure that its case describes."""


def prepare() -> None:
    """Exit with the names of the missing tools, if there are any, and install TypeScript once."""
    missing = [name for name in _PROGRAMS if not shutil.which(name)]
    missing += [name for name in _MODULES if not importlib.util.find_spec(name)]
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("Python.h")
    if missing:
        raise SystemExit(f"The benchmark needs what is not installed: {', '.join(missing)}.")
    if (_TYPESCRIPT_PROGRAMS / "tsc").exists():
        return
    _TYPESCRIPT_FOLDER.mkdir(parents=True, exist_ok=True)
    options = ("--prefix", _TYPESCRIPT_FOLDER, "--no-audit", "--no-fund", "--ignore-scripts")
    if subprocess.run(["npm", "install", *options, _TYPESCRIPT], stdout=sys.stderr).returncode:
        raise SystemExit(f"The benchmark needs tsc, and npm could not install {_TYPESCRIPT}.")


def digest(case: Case) -> str:
    """Return a name for the case's output, which changes when its project or command does."""
    inputs = (sorted(case.files.items()), case.command, _SETTINGS, _TYPESCRIPT)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]


def run(case: Case) -> str:
    """Return the command's stdout and stderr, merged. The command must fail."""
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve()
        project = root / "workspace"
        (root / "tmp").mkdir()
        for name, content in case.files.items():
            path = project / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        folders = (Path(sys.executable).parent, _TYPESCRIPT_PROGRAMS, os.environ["PATH"])
        environment = {
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
            **_SETTINGS,
            "PATH": os.pathsep.join(map(str, folders)),
            "TMPDIR": str(root / "tmp"),
            "npm_config_cache": str(root / "tmp/npm"),
        }
        try:
            ended = subprocess.run(
                ["bash", "-c", case.command],
                cwd=project,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=300,
            )
        except subprocess.TimeoutExpired:
            raise UnfitError("its command did not end") from None
    if not ended.returncode:
        raise UnfitError("its command did not fail")
    # The folder's random name would change the count of tokens from run to run.
    return ended.stdout.decode(errors="replace").replace(str(root), "")
