"""The allow-list of host files that each program needs. The host's settings are never copied."""

import json
import mmap
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from xml.sax.saxutils import escape

from agent_sandbox._cache.cache import cached, digest, file_fingerprints, logger
from agent_sandbox._errors import ImageError
from agent_sandbox._images.runtime import runtime_folder
from agent_sandbox._images.tree import Tree, shared_libraries, system_library_folder
from agent_sandbox._provision.tools import SYSTEM_PATH, run_tool, system_tool

_NODE_BUILTIN = re.compile(rb"(/usr/share/nodejs/\w[\w.-]*)/[\w./-]+\.[cm]?js\0")
_R_HOME = "/usr/lib/R"
_R_FOLDERS = ("bin", "lib", "modules", "library", "site-library")
_R_EXCLUDES = ("translations", "tcltk", "R_de.so")
_FONTS = Path("/usr/share/fonts")
_FAMILIES = ("sans-serif", "serif", "monospace")
_STYLES = ("", ":bold", ":italic", ":bold:italic")
_CJK_LANGUAGES = ("zh-cn", "ja", "ko")
# This keeps the user's home folder and environment from influencing what is copied.
_CLEAN_ENVIRONMENT = {"PATH": SYSTEM_PATH, "HOME": "/nonexistent", "LC_ALL": "C.UTF-8"}


class Program:
    """The default recipe, which copies one executable and its shared libraries."""

    def __init__(self, source: Path) -> None:
        self.source = source

    def identity(self) -> object:
        """Return a value that changes when the copy is stale, as after a library's update."""
        return file_fingerprints([*self.binaries, *self.libraries])

    def add_to(self, tree: Tree, place: str) -> None:
        # A program that bundles libraries beside itself, as conda's do, keeps that layout under
        # /opt, because they may be newer than the system's libraries of the same name.
        prefix = self.source.parent / ".."
        moved = Path("/opt", Path(place).name)
        found = shared_libraries(self.binaries)
        own = {name for name, path in found.items() if path.is_relative_to(prefix / "lib")}
        system = system_library_folder()
        for name, path in found.items():
            tree.copy(path, moved / path.relative_to(prefix) if name in own else system / name)
        if own:
            tree.copy(self.source, moved / "bin" / moved.name)
            tree.link(place, f"{moved}/bin/{moved.name}")
        else:
            tree.copy(self.source, place)

    @cached_property
    def binaries(self) -> list[Path]:
        return [self.source]

    @cached_property
    def libraries(self) -> list[Path]:
        return _cached_paths(
            "libraries", self.binaries, lambda: shared_libraries(self.binaries).values()
        )


class Node(Program):
    """Debian builds Node to read some of its own modules from /usr/share/nodejs at each start."""

    def identity(self) -> object:
        return super().identity(), file_fingerprints(self._builtins)

    def add_to(self, tree: Tree, place: str) -> None:
        super().add_to(tree, place)
        for folder in self._builtins:
            tree.copy_folder(folder, skip=("*.d.ts", "*.map", "*.md"))

    @cached_property
    def _builtins(self) -> list[Path]:
        """The modules' folders. They differ between releases, so they are read from the binary."""
        files = [self.source, *(p for p in self.libraries if p.name.startswith("libnode"))]
        return _cached_paths(
            "builtins", files, lambda: sorted(set().union(*map(_node_module_folders, files)))
        )


class R(Program):
    """Copies R to /usr/lib/R, with the packages in its own folder and fonts for plots."""

    def identity(self) -> object:
        packages = sorted(self._folders[0].glob("*library/*/DESCRIPTION"))
        fonts = file_fingerprints([_FONTS, *sorted(_FONTS.glob("*")), *sorted(_FONTS.glob("*/*"))])
        return super().identity(), file_fingerprints(packages), fonts, self._settings

    def add_to(self, tree: Tree, place: str) -> None:
        home, share = self._folders
        for name in _R_FOLDERS:
            tree.copy_folder(home / name, f"{_R_HOME}/{name}", skip=_R_EXCLUDES)
        tree.copy_folder(share, f"{_R_HOME}/share")
        tree.copy(self.source, f"{_R_HOME}/bin/Rscript")
        tree.write(
            f"{_R_HOME}/bin/R", _relocate_launcher((home / "bin/R").read_text()), executable=True
        )
        tree.link("/usr/bin/R", f"{_R_HOME}/bin/R")
        tree.write(place, self._settings["Rscript"], executable=True)
        for name in ("Renviron", "ldpaths", "repositories"):
            tree.write(f"{_R_HOME}/etc/{name}", self._settings[name])
        tree.copy_libraries(shared_libraries(self.binaries))
        # The C library loads these to convert text, which R needs for Latin-1 files and for PDFs.
        tree.copy_folder(system_library_folder() / "gconv")
        _add_fonts(tree, self._settings["fonts.conf"])

    @cached_property
    def binaries(self) -> list[Path]:
        home = self._folders[0]
        patterns = ("bin/exec/R", "lib/*.so", "modules/*.so", "*library/*/libs/*.so")
        found = [path for pattern in patterns for path in sorted(home.glob(pattern))]
        wanted = [p for p in found if set(p.relative_to(home).parts).isdisjoint(_R_EXCLUDES)]
        return [self.source, *wanted]

    @cached_property
    def _folders(self) -> list[Path]:
        """R's home, and its shared data, which Debian keeps elsewhere."""

        def ask() -> list[Path]:
            code = 'writeLines(c(R.home(), R.home("share")))'
            output = run_tool(
                self.source, "--vanilla", "-e", code, env=_CLEAN_ENVIRONMENT, timeout=300
            )
            folders = [Path(line) for line in output.decode().splitlines()[-2:]]
            if len(folders) != 2 or not (folders[0] / "bin/exec/R").is_file():
                raise ImageError(
                    f"{self.source} does not say where R is installed. "
                    "Give the full path of a working Rscript in the image's programs."
                )
            return folders

        return _cached_paths("r", [self.source], ask)

    @cached_property
    def _settings(self) -> dict[str, str]:
        return {p.name: p.read_text() for p in sorted((runtime_folder() / "recipes/r").iterdir())}


def _cached_paths(topic: str, files: list[Path], find: Callable[[], Iterable[Path]]) -> list[Path]:
    """Cache a list of paths that is slow to find and depends only on `files`."""

    def build(entry: Path) -> None:
        (entry / "list.json").write_text(json.dumps(list(map(str, find()))))

    entry = cached("libraries", digest(topic, file_fingerprints(files)), build)
    return list(map(Path, json.loads((entry / "list.json").read_text())))


def _node_module_folders(binary: Path) -> set[Path]:
    with binary.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return {Path(folder.decode()) for folder in _NODE_BUILTIN.findall(content)}


def _relocate_launcher(launcher: str) -> str:
    """Rewrite R's start-up script to use the guest's folders instead of the host's."""
    folders = {"HOME": "", "SHARE": "/share", "INCLUDE": "/include", "DOC": "/doc"}
    for name, folder in folders.items():
        launcher = re.sub(rf"(?m)^(R_{name}_DIR)=.*", rf"\1={_R_HOME}{folder}", launcher)
    return re.sub(r"(?m)^SED=.*", "SED=/usr/bin/sed", launcher)


def _add_fonts(tree: Tree, settings: str) -> None:
    """Copy the host's font for each generic family, and for Chinese, Japanese and Korean."""
    patterns = [family + style for family in _FAMILIES for style in _STYLES]
    patterns += [f"sans-serif:lang={language}" for language in _CJK_LANGUAGES]
    found = {}
    for pattern in patterns:
        font = _system_font(pattern)
        if font is not None:
            found[pattern] = font
    if not found:
        logger.warning(
            "R's plots will have no readable text: fc-match finds no font in %s. "
            "Install fontconfig and a font, such as fonts-dejavu-core.",
            _FONTS,
        )
    for pattern, (family, file) in found.items():
        tree.copy(file)
        settings = settings.replace(f"@{pattern}@", escape(family))
    tree.write("/etc/fonts/fonts.conf", settings)


def _system_font(pattern: str) -> tuple[str, Path] | None:
    matcher = system_tool("fc-match")
    if matcher is None:
        return None
    listing = run_tool(
        matcher, "--sort", "--format=%{family[0]}\t%{file}\n", pattern, env=_CLEAN_ENVIRONMENT
    )
    for line in listing.decode(errors="replace").splitlines():
        family, _, name = line.partition("\t")
        file = Path(name).resolve()
        if file.is_relative_to(_FONTS) and file.is_file():
            return family, file
    return None
