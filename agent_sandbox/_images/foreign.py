"""Fits a Debian or OCI system out as a guest. Its tree is hostile, and nothing in it runs here."""

import json
import posixpath
from dataclasses import replace
from pathlib import Path

from agent_sandbox._cache.cache import logger
from agent_sandbox._errors import ImageError
from agent_sandbox._images import runtime, survey, toolkit
from agent_sandbox._images.bootstrap import debian_base
from agent_sandbox._images.image import Image
from agent_sandbox._images.oci import file_base
from agent_sandbox._images.origins import Debian, OciFile, Origin
from agent_sandbox._images.packages import packages_layer
from agent_sandbox._images.pip import add_pip_commands, pip_layer, pip_runs_on
from agent_sandbox._images.python import Python
from agent_sandbox._images.registry import registry_base
from agent_sandbox._images.toolkit import PRIVATE
from agent_sandbox._images.tree import Tree

_PACKAGES, _SCRIPTS, _HOME = f"{PRIVATE}/packages", f"{PRIVATE}/bin", f"{PRIVATE}/guest"
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The code runs as the guest's own user, whoever the image was made for.
_NOT_THE_IMAGES = ("HOME", "USER", "LOGNAME", "HOSTNAME", "PWD")
_ONLY_IF_MISSING = ("/etc/os-release", runtime.CERTIFICATES)
_LOCALE = Path("/usr/lib/locale/C.utf8")
# Runs just after the folder that it lies in joins sys.path, and goes ahead of that folder.
_PATH_HOOK = f"import sys; {_PACKAGES!r} in sys.path or sys.path.insert(-1, {_PACKAGES!r})\n"


class ForeignSystem:
    packages = _PACKAGES

    def __init__(self, image: Image, origin: Origin) -> None:
        self._origin, self._base = origin, _base_of(origin)
        self._found = Tree(self._base / "tree", merged_usr=False)
        variables = json.loads((self._base / "environment.json").read_text())
        self._variables = {k: v for k, v in variables.items() if k not in _NOT_THE_IMAGES}
        self._path = self._variables.get("PATH") or _USUAL_PATH
        self._programs = {posixpath.basename(p): self._require(p) for p in image._named_programs}
        self._command = self._which("python3") or self._which("python")
        self._own = survey.examine_python(self._found, self._command) if self._command else None
        self._python = Python(toolkit.PYTHON, packages=_PACKAGES, scripts=_SCRIPTS)
        if own := self._own:
            self._python = replace(
                self._python, command=own.command, minor=own.minor, platform=own.platform
            )
        self._ours = [toolkit.toolkit_layer()]
        if image.packages:
            self._ours.append(packages_layer(image.packages, self._python))
        self._has_pip = (own and own.has_pip) or Tree(self._ours[-1]).names_in(f"{_PACKAGES}/pip")
        if not self._has_pip and pip_runs_on(self._python):
            self._ours.append(pip_layer(self._python))
            self._has_pip = True
        self._runtime = runtime.program_files(_HOME, toolkit.PYTHON) | runtime.etc_files()

    @property
    def identity(self) -> object:
        return (
            runtime.recipes_digest("foreign", "survey"),
            [layer.name for layer in (self._base, *self._ours)],
            runtime.fingerprint(self._runtime),
            self._programs,
        )

    def assemble(self, root: Path) -> Tree:
        self._warn()
        tree = Tree(root, merged_usr=False)
        tree.merge(self._found.root)
        for name in (*runtime.MOUNT_POINTS, PRIVATE.lstrip("/")):
            tree.remove(f"/{name}")
            (root / name).mkdir()
        # Merging and compiling follow links, so they keep to the private folder, and come before
        # any write that a link of the image's could lead into it.
        for layer in self._ours:
            tree.merge(layer)
        private = {path: data for path, data in self._runtime.items() if path.startswith(_HOME)}
        for path, content in private.items():
            tree.write(path, content)
        tree.compile(_HOME)
        for path, content in self._runtime.items():
            if path not in private:
                self._add_system_file(tree, path, content)
        for path, target in runtime.LINKS.items():
            if tree.resolve(posixpath.dirname(path)) != root:  # or /var/tmp would be /tmp itself
                tree.remove(path)
                tree.link(path, target)
        self._add_shells(tree)
        self._add_python(tree)
        settings = {
            "environment": self._environment(),
            "programs": self._programs | {"python": self._python.command},
        }
        tree.write(f"{_HOME}/agent_sandbox/_guest/image.json", json.dumps(settings))
        return tree

    def _which(self, name: str) -> str | None:
        return survey.which(self._found, name, self._path)

    def _require(self, program: str) -> str:
        if found := self._which(program):
            return found
        raise ImageError(
            f"{self._origin} has no program {program!r} on its PATH ({self._path!r:.300}). Here "
            "`programs` names what the image already has: give its full path, or leave it out."
        )

    def _warn(self) -> None:
        if self._command and not self._own:
            logger.warning(
                "The Python of %s is not a whole CPython 3.%d or later, so run_code uses a copy of "
                "this host's, without the image's packages.",
                *(self._origin, survey.OLDEST_MINOR),
            )
        if not self._has_pip:
            logger.warning(
                "%s has no pip, and this host's is too new for its Python.", self._origin
            )
        for name in ("workspace", "outputs", "inputs"):
            if self._found.names_in(f"/{name}"):
                logger.warning("The sandbox's own /%s hides the one in %s.", name, self._origin)

    def _add_system_file(self, tree: Tree, path: str, ours: bytes) -> None:
        theirs = self._found.read(path)
        if theirs and path in _ONLY_IF_MISSING:
            return
        if path in ("/etc/passwd", "/etc/group"):
            ours = _merged_accounts(ours, theirs)
        elif path == "/etc/gitconfig":
            ours += theirs
        tree.remove(path)
        tree.write(path, ours, executable=path == runtime.INIT)

    def _add_shells(self, tree: Tree) -> None:
        bash = self._which("/bin/bash") or self._which("bash")
        if bash is None or self._found.resolve(bash).name == "busybox":
            bash = toolkit.BASH
            tree.link(f"{_SCRIPTS}/bash", bash)
            if not self._found.names_in(str(_LOCALE)):  # or it would count bytes as characters
                tree.copy_folder(_LOCALE)
        for shell in ("/bin/bash", "/bin/sh"):
            if bash != shell and (shell == "/bin/bash" or not self._which(shell)):
                tree.remove(shell)
                tree.link(shell, bash)

    def _add_python(self, tree: Tree) -> None:
        for name in ("python", "python3"):
            tree.link(f"{_SCRIPTS}/{name}", self._python.command)
        if self._has_pip:
            add_pip_commands(tree, self._python)
        if settings := self._own and self._own.venv_settings:
            # Only then may pip install for the user, whose folder is the one that can be written.
            shared = b"\ninclude-system-site-packages = true\n"
            lines = self._found.read(settings).splitlines()
            kept = [line for line in lines if not line.startswith(b"include-system-site")]
            tree.write(settings, b"\n".join(kept) + shared)
        if len(self._ours) > 1:
            tree.write(
                f"{self._own.site if self._own else toolkit.SITE}/00-sandbox.pth", _PATH_HOOK
            )

    def _environment(self) -> dict[str, str]:
        variables = self._variables | {"PATH": f"{self._path}:{_SCRIPTS}:/workspace/.local/bin"}
        if not self._own:
            variables.pop("PYTHONHOME", None)
        return variables


def _base_of(origin: Origin) -> Path:
    """An entry with the system's `tree`, and its `environment.json`."""
    try:
        if isinstance(origin, Debian):
            return debian_base(origin)
        return file_base(origin) if isinstance(origin, OciFile) else registry_base(origin)
    except ImageError as error:
        raise ImageError(f"Cannot make an image from {origin}: {error}") from None


def _merged_accounts(ours: bytes, theirs: bytes) -> bytes:
    """Ours, and those of theirs that share neither a name nor a number with one of ours."""

    def keys(line: bytes) -> set[bytes]:
        return set(line.split(b":")[0:3:2])

    taken = set().union(*map(keys, ours.splitlines()))
    return ours + b"".join(line + b"\n" for line in theirs.splitlines() if not keys(line) & taken)
