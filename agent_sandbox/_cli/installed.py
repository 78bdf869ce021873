"""Which package of a host's Python has a module or a command. Only metadata is read.

Starting that Python to ask it would run the packages' `.pth` files.
"""

from collections.abc import Callable
from importlib.metadata import Distribution, distributions
from pathlib import Path

_SITES = ("lib*/python3*/site-packages", "lib/python3*/dist-packages")


def with_module(python: Path, module: str) -> str | None:
    stem = module.replace(".", "/")
    files = {f"{stem}.py", f"{stem}/__main__.py"}
    prefixes = [prefix := python.absolute().parent.parent]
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
        # What came from a folder or a URL may be a stranger's package under that name in an index.
        if has_it(package) and package.read_text("direct_url.json") is None:
            return f"{package.name}=={package.version}"
    return None
