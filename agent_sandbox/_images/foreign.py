"""Turns a Debian or OCI system into a guest's root file system.

The system is untrusted, so none of its programs is ever run on the host.
"""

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
from agent_sandbox._images.registry.pull import registry_base
from agent_sandbox._images.toolkit import PRIVATE
from agent_sandbox._images.tree import Tree

_PACKAGES = f"{PRIVATE}/packages"
_SCRIPTS = f"{PRIVATE}/bin"
_GUEST_PROGRAM = f"{PRIVATE}/guest"
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The code runs as the sandbox's user, so the image's values for these would be wrong.
_IGNORED_VARIABLES = ("HOME", "USER", "LOGNAME", "HOSTNAME", "PWD")
_ONLY_IF_MISSING = ("/etc/os-release", "/etc/protocols", "/etc/services", runtime.CERTIFICATES)
_LOCALE = Path("/usr/lib/locale/C.utf8")
# Python runs this .pth line right after it appends site-packages to sys.path, so index -1 puts
# our packages just ahead of the image's.
_PATH_HOOK = f"import sys; {_PACKAGES!r} in sys.path or sys.path.insert(-1, {_PACKAGES!r})\n"


class ForeignSystem:
    """A Debian or OCI system, and the layers that make it usable as a guest."""

    packages = _PACKAGES

    def __init__(self, image: Image, origin: Origin) -> None:
        self._origin = origin
        self._base = _base_of(origin)
        self._base_tree = Tree(self._base / "tree", merged_usr=False)
        variables = json.loads((self._base / "environment.json").read_text())
        self._variables = {
            name: value for name, value in variables.items() if name not in _IGNORED_VARIABLES
        }
        self._path = self._variables.get("PATH") or _DEFAULT_PATH
        self._programs = {
            posixpath.basename(program): self._require(program) for program in image._named_programs
        }

        self._python_on_path = self._which("python3") or self._which("python")
        self._image_python = None
        if self._python_on_path:
            self._image_python = survey.examine_python(self._base_tree, self._python_on_path)
        self._python = Python(toolkit.PYTHON, packages=_PACKAGES, scripts=_SCRIPTS)
        if self._image_python:
            self._python = replace(
                self._python,
                command=self._image_python.command,
                minor=self._image_python.minor,
                platform=self._image_python.platform,
                free_threaded=self._image_python.free_threaded,
            )

        self._layers = [toolkit.toolkit_layer()]
        if image.packages:
            self._layers.append(packages_layer(image.packages, self._python))
        image_has_pip = self._image_python is not None and self._image_python.has_pip
        self._has_pip = image_has_pip or bool(Tree(self._layers[-1]).names_in(f"{_PACKAGES}/pip"))
        if not self._has_pip and pip_runs_on(self._python):
            self._layers.append(pip_layer(self._python))
            self._has_pip = True
        self._runtime = runtime.program_files(_GUEST_PROGRAM, toolkit.PYTHON) | runtime.etc_files()

    @property
    def identity(self) -> object:
        """Everything that the assembled tree depends on, for its cache key."""
        return (
            runtime.recipes_digest("foreign", "survey"),
            [layer.name for layer in (self._base, *self._layers)],
            runtime.fingerprint(self._runtime),
            self._programs,
        )

    def assemble(self, root: Path) -> Tree:
        """Build the guest's tree at `root`."""
        self._warn()
        tree = Tree(root, merged_usr=False)
        tree.merge(self._base_tree.root)
        for name in (*runtime.MOUNT_POINTS, PRIVATE.lstrip("/")):
            tree.remove(f"/{name}")
            (root / name).mkdir()
        # Merging and compiling follow symlinks. So they touch only the private folder, and come
        # before any write that one of the image's symlinks could redirect into that folder.
        for layer in self._layers:
            tree.merge(layer)
        private = {
            path: data for path, data in self._runtime.items() if path.startswith(_GUEST_PROGRAM)
        }
        for path, content in private.items():
            tree.write(path, content)
        tree.compile(_GUEST_PROGRAM)
        for path, content in self._runtime.items():
            if path not in private:
                self._add_system_file(tree, path, content)
        for path, target in runtime.LINKS.items():
            # If /var links to the root, /var/tmp is /tmp itself and must not be replaced.
            if tree.resolve(posixpath.dirname(path)) != root:
                tree.remove(path)
                tree.link(path, target)
        self._add_shells(tree)
        self._add_python(tree)
        settings = {
            "environment": self._environment(),
            "programs": self._programs | {"python": self._python.command},
        }
        tree.write(f"{_GUEST_PROGRAM}/agent_sandbox/_guest/image.json", json.dumps(settings))
        return tree

    def _which(self, name: str) -> str | None:
        return survey.which(self._base_tree, name, self._path)

    def _require(self, program: str) -> str:
        if found := self._which(program):
            return found
        raise ImageError(
            f"{self._origin} has no program {program!r} on its PATH ({self._path!r:.300}). Here "
            "`programs` names what the image already has: give its full path, or leave it out."
        )

    def _warn(self) -> None:
        if self._python_on_path and not self._image_python:
            logger.warning(
                "The Python of %s is not a whole CPython 3.%d or later, so run_code uses a copy of "
                "this host's, without the image's packages.",
                self._origin,
                survey.MIN_PYTHON_MINOR,
            )
        if not self._has_pip:
            logger.warning(
                "%s has no pip, and this host's is too new for its Python.", self._origin
            )
        for name in ("workspace", "outputs", "inputs"):
            if self._base_tree.names_in(f"/{name}"):
                logger.warning("The sandbox's own /%s hides the one in %s.", name, self._origin)

    def _add_system_file(self, tree: Tree, path: str, ours: bytes) -> None:
        theirs = self._base_tree.read(path)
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
        if bash is None or self._base_tree.resolve(bash).name == "busybox":
            bash = toolkit.BASH
            tree.link(f"{_SCRIPTS}/bash", bash)
            # Without a UTF-8 locale, bash would count bytes as characters.
            if not self._base_tree.names_in(str(_LOCALE)):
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
        if self._image_python and self._image_python.venv_settings:
            # pip needs this setting to install into the user's folder, the only writable one.
            settings = self._image_python.venv_settings
            shared = b"\ninclude-system-site-packages = true\n"
            lines = self._base_tree.read(settings).splitlines()
            kept = [line for line in lines if not line.startswith(b"include-system-site")]
            tree.write(settings, b"\n".join(kept) + shared)
        if len(self._layers) > 1:
            site = self._image_python.site if self._image_python else toolkit.SITE
            tree.write(f"{site}/00-sandbox.pth", _PATH_HOOK)

    def _environment(self) -> dict[str, str]:
        variables = self._variables | {"PATH": f"{self._path}:{_SCRIPTS}:/workspace/.local/bin"}
        if not self._image_python:
            variables.pop("PYTHONHOME", None)
        return variables


def _base_of(origin: Origin) -> Path:
    """Return the cache entry that holds the system's `tree` and `environment.json`."""
    try:
        if isinstance(origin, Debian):
            return debian_base(origin)
        if isinstance(origin, OciFile):
            return file_base(origin)
        return registry_base(origin)
    except ImageError as error:
        raise ImageError(f"Cannot make an image from {origin}: {error}") from None


def _merged_accounts(ours: bytes, theirs: bytes) -> bytes:
    """Merge two passwd or group files, dropping the image's lines whose name or id we use."""

    def keys(line: bytes) -> set[bytes]:
        return set(line.split(b":")[0:3:2])

    taken = set().union(*map(keys, ours.splitlines()))
    return ours + b"".join(line + b"\n" for line in theirs.splitlines() if not keys(line) & taken)
