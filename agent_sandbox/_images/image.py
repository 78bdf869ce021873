"""The description of a guest's root file system."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._images.origins import Debian, Origin, oci_origin

_DEFAULT_PACKAGES = (
    "numpy",
    "pandas",
    "matplotlib",
    "openpyxl",
    "scipy",
    "pyarrow",
    "tabulate",
    "jinja2",
    "xlsxwriter",
    "ipython",
)
_DATA_SCIENCE = (
    "seaborn",
    "scikit-learn",
    "statsmodels",
    "plotly",
    "sympy",
    "pypdf",
    "python-docx",
)
_CODING_APT = (
    "build-essential",
    "git",
    "nodejs",
    "npm",
    "ripgrep",
    "jq",
    "tmux",
    "curl",
    "python3-dev",
    "python3-venv",
    "pkg-config",
    "procps",
    "unzip",
    "ca-certificates",
)
# These characters allow a name, extras and versions, but no option, path, URL or marker.
_REQUIREMENT_CHARACTERS = re.compile(r"[A-Za-z0-9][\w\s.,\[\]<>=!~*+-]*")
_MODULE = re.compile(r"[A-Za-z_]\w*(\.\w+)*")
_PROGRAM = re.compile(r"[^\0]+")
_APT_PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]*[a-z0-9+](=[0-9][A-Za-z0-9.+~:-]*)?")
_HIDDEN_BY_MOUNTS = {"workspace", "outputs", "inputs", "tmp", "run", "dev", "proc", "sys"}
_LANGUAGE_OF_PROGRAM = {"node": "javascript", "Rscript": "r"}
_PROGRAM_OF_APT = {"nodejs": "node", "npm": "node", "r-base": "Rscript", "r-base-core": "Rscript"}

_Files = Mapping[str, str | os.PathLike[str] | bytes]


@dataclass(frozen=True, init=False)
class Image:
    """A description of a sandbox's root file system.

    `Image(...)` has the host's Python, bash and the usual command-line tools. For another system,
    use `Image.debian` or `Image.from_oci`. Creating an Image builds nothing: the first sandbox that
    uses it builds it into the cache. Images are immutable, hashable and picklable.

    Args:
        packages: Python packages to install from wheels, such as `"pandas"` or `"pandas>=2"`.
        preload: Modules to import before a sandbox starts, so that importing them is instant. The
            default is whichever of numpy, pandas and matplotlib the image has.
        programs: Programs to copy from the host, as names on its PATH or as full paths.
        files: Maps an absolute path in the guest to a host file, a host folder, or bytes.

    Attributes:
        packages: The Python packages, as given.
        preload: The modules to preload, or None for the default.
        programs: The programs, as given.
        files: Pairs of a guest path and an absolute host path or bytes, sorted by guest path.

    Raises:
        InvalidArgumentError: An argument is malformed, or a file's destination is in a folder
            that the sandbox mounts over, such as /workspace or /tmp.
    """

    packages: tuple[str, ...]
    preload: tuple[str, ...] | None
    programs: tuple[str, ...]
    files: tuple[tuple[str, Path | bytes], ...]
    _origin: Origin | None

    def __init__(
        self,
        packages: Iterable[str] = _DEFAULT_PACKAGES,
        *,
        preload: Iterable[str] | None = None,
        programs: Iterable[str] = (),
        files: _Files | None = None,
    ) -> None:
        packages = _check_names("packages", packages, _is_requirement, "'pandas' or 'pandas>=2'")
        if preload is not None:
            preload = _check_names("preload", preload, _MODULE.fullmatch, "'scipy.io'")
        # The dataclass is frozen, so its fields cannot be assigned in the usual way.
        vars(self).update(
            packages=packages,
            preload=preload,
            programs=_check_names("programs", programs, _PROGRAM.fullmatch, "'node'"),
            files=_check_files({} if files is None else files),
            _origin=None,
        )

    @classmethod
    def minimal(cls) -> Self:
        """Describe an image with only Python, bash and the usual tools.

        Returns:
            An image that can be built without a network.
        """
        return cls(packages=())

    @classmethod
    def data_science(cls, packages: Iterable[str] = ()) -> Self:
        """Describe the default image with more libraries for analysis.

        It adds seaborn, scikit-learn, statsmodels, plotly, sympy, pypdf and python-docx.

        Args:
            packages: More Python packages.

        Returns:
            The image, which is built on first use.

        Raises:
            InvalidArgumentError: An argument is malformed.
        """
        return cls(_with_defaults([*_DEFAULT_PACKAGES, *_DATA_SCIENCE], cls(packages).packages))

    @classmethod
    def debian(
        cls,
        apt: Iterable[str] = (),
        packages: Iterable[str] = (),
        *,
        preload: Iterable[str] | None = None,
        programs: Iterable[str] = (),
        files: _Files | None = None,
    ) -> Self:
        """Describe a Debian system: the host's release on a Debian host, and Debian 13 elsewhere.

        Building it needs Linux with user namespaces, but neither root nor a system package.

        Args:
            apt: Debian packages to install, such as `"gcc"` or `"make=4.3-4.1"`.
            packages: Python packages to install from wheels, for the image's Python.
            preload: Modules to import before a sandbox starts, as for `Image`.
            programs: Programs that the system already has. The build checks that they exist, and
                the model is told about them. Nothing is copied from the host.
            files: Files to add, as for `Image`.

        Returns:
            The image, which is built on first use.

        Raises:
            InvalidArgumentError: An argument is malformed.
        """
        origin = Debian(_check_names("apt", apt, _APT_PACKAGE.fullmatch, "'gcc' or 'make=4.3-4.1'"))
        return cls(packages, preload=preload, programs=programs, files=files)._set_origin(origin)

    @classmethod
    def coding(cls, apt: Iterable[str] = (), packages: Iterable[str] = ()) -> Self:
        """Describe a Debian system for a coding agent.

        It has C and C++ compilers, Python with its headers, venv and uv, Node and npm, git,
        ripgrep, jq, tmux, curl and apt.

        Args:
            apt: More Debian packages, as for `Image.debian`.
            packages: More Python packages.

        Returns:
            The image, which is built on first use.

        Raises:
            InvalidArgumentError: An argument is malformed.
        """
        added = cls.debian(apt, packages)
        assert isinstance(added._origin, Debian)
        return cls.debian(
            _with_defaults(_CODING_APT, added._origin.apt), _with_defaults(["uv"], added.packages)
        )

    @classmethod
    def from_oci(
        cls,
        reference_or_archive: str | os.PathLike[str],
        *,
        packages: Iterable[str] = (),
        preload: Iterable[str] | None = None,
        programs: Iterable[str] = (),
        files: _Files | None = None,
    ) -> Self:
        """Describe a system that comes from a container image.

        Args:
            reference_or_archive: A name in a registry, such as `"python:3.13-slim"`, or the path
                of an archive or an OCI layout. A string is a path if it starts with `/`, `.` or
                `~`, or ends with `.tar`, `.tar.gz` or `.tgz`. To choose among several images in
                one file, write `oci:PATH:NAME`, `oci-archive:PATH:NAME` or
                `docker-archive:PATH:NAME`.
            packages: Python packages to install from wheels, for the image's Python.
            preload: Modules to import before a sandbox starts, as for `Image`.
            programs: Programs that the system already has. The build checks that they exist, and
                the model is told about them. Nothing is copied from the host.
            files: Files to add, as for `Image`.

        Returns:
            The image, which is pulled or unpacked on first use.

        Raises:
            InvalidArgumentError: An argument is malformed.
        """
        origin = oci_origin(reference_or_archive)
        return cls(packages, preload=preload, programs=programs, files=files)._set_origin(origin)

    def _set_origin(self, origin: Origin) -> Self:
        """Set the origin in place. Call this only on an image that nobody else has seen yet."""
        vars(self).update(_origin=origin)
        return self

    @property
    def _apt(self) -> tuple[str, ...]:
        """The names of the Debian packages, without their versions."""
        apt = self._origin.apt if isinstance(self._origin, Debian) else ()
        return tuple(package.partition("=")[0] for package in apt)

    @property
    def _named_programs(self) -> tuple[str, ...]:
        """The programs that the image must have: those given, and those that `apt` implies."""
        implied = [_PROGRAM_OF_APT[name] for name in self._apt if name in _PROGRAM_OF_APT]
        return (*implied, *self.programs)

    @property
    def languages(self) -> tuple[str, ...]:
        """The values that `run_code` accepts as `language` in this image.

        These are `"python"` and `"bash"`, plus `"javascript"` if the image names `node` and `"r"`
        if it names `Rscript`, in `programs` or through their Debian packages.
        """
        names = {os.path.basename(program) for program in self._named_programs}
        others = [language for name, language in _LANGUAGE_OF_PROGRAM.items() if name in names]
        return ("python", "bash", *others)


def _with_defaults(defaults: Iterable[str], given: tuple[str, ...]) -> list[str]:
    """A given entry, which may name a version, takes the place of the default of its name."""
    names = {re.split(r"[\s\[<>=!~]", entry, maxsplit=1)[0].lower() for entry in given}
    return [*(name for name in defaults if name not in names), *given]


def _is_requirement(text: str) -> bool:
    """Whether `text` names a package on an index. It may come from an untrusted save or script."""
    if text in _DEFAULT_PACKAGES:
        return True  # This spares the default image the slow import below.
    if not _REQUIREMENT_CHARACTERS.fullmatch(text):
        return False
    from packaging.requirements import Requirement

    try:
        Requirement(text)
    except ValueError:
        return False
    return True


def _check_names(
    argument: str, values: object, is_valid: Callable[[str], object], example: str
) -> tuple[str, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InvalidArgumentError(f"Image's {argument} must be a list, not {values!r}.")
    names = tuple(values)
    for name in names:
        if not isinstance(name, str) or not is_valid(name):
            raise InvalidArgumentError(
                f"{name!r} cannot be one of Image's {argument}. Write it like {example}."
            )
    return names


def _check_files(files: object) -> tuple[tuple[str, Path | bytes], ...]:
    if not isinstance(files, Mapping):
        raise InvalidArgumentError("Image's files must map guest paths to host paths or bytes.")
    checked = []
    for place, source in files.items():
        parts = PurePosixPath(place).parts if isinstance(place, str) and "\0" not in place else ()
        if len(parts) < 2 or parts[0] != "/" or ".." in parts or parts[1] in _HIDDEN_BY_MOUNTS:
            raise InvalidArgumentError(
                f"Image's files cannot go to {place!r}. Give an absolute path on the read-only "
                "root, such as '/opt/data.csv'; `inputs` and `files.write` fill the other folders."
            )
        if not isinstance(source, bytes | str | os.PathLike):
            raise InvalidArgumentError(f"Image's files[{place!r}] must be a host path or bytes.")
        checked.append((place, source if isinstance(source, bytes) else Path(source).absolute()))
    return tuple(sorted(checked, key=lambda pair: pair[0]))
