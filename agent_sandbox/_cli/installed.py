"""Finds the package that provides a module or a command in one of the host's Pythons.

Only metadata is read, because starting that Python would run its packages' `.pth` files.
"""

from collections.abc import Callable
from importlib.metadata import Distribution, distributions
from pathlib import Path

_SITES = ("lib*/python3*/site-packages", "lib/python3*/dist-packages")


def with_module(python: Path, module: str) -> str | None:
    stem = module.replace(".", "/")
    files = {f"{stem}.py", f"{stem}/__main__.py"}
    prefix = python.absolute().parent.parent
    prefixes = [prefix]
    if not (prefix / "pyvenv.cfg").exists():
        prefixes += [Path.home() / ".local", prefix / "local"]
    return _pinned(prefixes, lambda package: not files.isdisjoint(map(str, package.files or ())))


def with_command(program: Path) -> str | None:
    return _pinned(
        [program.parent.parent],
        lambda package: program.name in package.entry_points.select(group="console_scripts").names,
    )


def _pinned(prefixes: list[Path], has_it: Callable[[Distribution], bool]) -> str | None:
    sites = [str(site) for prefix in prefixes for form in _SITES for site in prefix.glob(form)]
    for package in distributions(path=sites):
        # A package from a folder or a URL may share its name with a stranger's package on an index.
        if has_it(package) and package.read_text("direct_url.json") is None:
            return f"{package.name}=={package.version}"
    return None
