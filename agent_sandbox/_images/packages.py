"""The layer of an image's Python packages."""

import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path

from agent_sandbox._cache.cache import cached, digest, progress, section
from agent_sandbox._errors import ImageError
from agent_sandbox._images.python import Python
from agent_sandbox._images.runtime import recipes_digest
from agent_sandbox._images.tree import FREE_THREADED, Tree
from agent_sandbox._outbound.certificates import bundles
from agent_sandbox._provision.pip_config import pip_settings
from agent_sandbox._provision.tools import ToolFailed, run_tool

# uv asks its interpreter whether wheels must be free-threaded, and has no option for that. It runs
# `python ... -c CODE`, so this answers in Python's place, with that one fact changed.
_STAND_IN = """#!/bin/sh
exec {python} -I -B -c '
import sys, sysconfig
sysconfig.get_config_vars()["Py_GIL_DISABLED"] = {free_threaded:d}
exec(sys.argv[-1])' "$@"
"""


def packages_layer(packages: tuple[str, ...], python: Python) -> Path:
    """Return the cache entry of a layer with these packages, installing them if necessary."""

    def build(entry: Path) -> None:
        progress(f"Installing {', '.join(packages)} into an image")
        tree = Tree(entry)
        target = tree.place(python.packages)
        install(packages, python, target)
        _move_scripts(tree, target / "bin", python)
        for private in (*target.glob("*.dist-info/direct_url.json"), *target.glob(".lock")):
            private.unlink()  # direct_url.json can contain an index's address and password.
        if python.accepts_host_bytecode:
            tree.compile(python.packages)
        tree.make_world_readable()

    abi = sysconfig.get_config_var("SOABI")
    key = digest(recipes_digest("packages"), sorted(packages), abi, astuple(python))
    return cached("layers", key, build)


def install(packages: tuple[str, ...], python: Python, target: Path) -> None:
    from uv import find_uv_bin

    # Wheels only: building from source would run the package's code on the host.
    options = ["--only-binary=:all:", "--link-mode=copy", "--no-sources", "--color=never"]
    if python.platform:
        options += [f"--python-version=3.{python.minor}", f"--python-platform={python.platform}"]
    try:
        with _interpreter_for_uv(python) as interpreter:
            command = ("pip", "install", "--python", interpreter, "--target", target, *options)
            run_tool(find_uv_bin(), *command, *packages, cwd=target.parent, env=_uv_environment())
    except ToolFailed as error:
        raise ImageError(
            f"Cannot install {', '.join(packages)} into the image. Check the names, that each has "
            "a wheel for its Python, and that the package index can be reached; Image.minimal() "
            f"needs no network. {error}"
        ) from None


@contextmanager
def _interpreter_for_uv(python: Python) -> Iterator[str | Path]:
    if python.platform is None or python.free_threaded == FREE_THREADED:
        yield sys.executable
        return
    with tempfile.TemporaryDirectory(prefix="python-", dir=section("scratch")) as folder:
        stand_in = Path(folder, "python")
        real = shlex.quote(sys.executable)
        stand_in.write_text(_STAND_IN.format(python=real, free_threaded=python.free_threaded))
        stand_in.chmod(0o700)
        yield stand_in


def _uv_environment() -> dict[str, str]:
    """Translate pip's settings for uv, which ignores them. Most hosts set their mirror there."""
    pip = pip_settings()
    extra = [url for url in pip.get("extra-index-url", "").split() if not url.startswith("file:")]
    links = [at for at in pip.get("find-links", "").split() if "://" in at or os.path.isdir(at)]
    translated = {
        "UV_INDEX_URL": pip.get("index-url"),
        "UV_EXTRA_INDEX_URL": " ".join(extra),
        "UV_FIND_LINKS": ",".join(links),
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
        # By itself, uv trusts only the authorities that are built into it.
        "SSL_CERT_FILE": pip.get("cert") or next(filter(os.path.isfile, bundles()), None),
    }
    return {name: value for name, value in translated.items() if value} | dict(os.environ)


def _move_scripts(tree: Tree, scripts: Path, python: Python) -> None:
    """Put commands on the guest's PATH, and make them start the guest's Python."""
    for script in scripts.glob("*"):
        content = script.read_bytes()
        if content.startswith(b"#!"):
            content = content.replace(os.fsencode(sys.executable), os.fsencode(python.command))
        tree.write(f"{python.scripts}/{script.name}", content, executable=True)
    shutil.rmtree(scripts, ignore_errors=True)
