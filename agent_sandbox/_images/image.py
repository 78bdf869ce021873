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

    `packages` replaces the default list. uv installs them from the index that the host's uv or pip
    uses. Nothing is built from source, so no package's code runs on the host. Versions that are
    left open are fixed at the first build. Python's and numpy's global random generators are
    reseeded in each sandbox, but one that a preloaded module made for itself is not.

    The host's files are copied by allow-list: its Python and standard library, moved to
    `/usr/local`; this library's pip; the tools in `runtime/recipes/tools.txt` that it has; their
    shared libraries; and time zones. Nothing else of its home, `/etc`, site-packages or index
    credentials gets in. An update to one of those files gives a new image.

    - Libraries that Python brings with it, as conda's does, go to `/usr/local/lib` for Python
      alone.
    - Free-threaded Python needs a wheel of its own for each of `packages`.
    - Where coreutils is one program, as on Amazon Linux, UBI and Ubuntu 26.04, `allow_programs`
      cannot keep its tools apart.
    - A tool that is a script for another language, such as Perl, is left out with a warning.

    Each of `programs` brings:

    - `node` (18 or later): its libraries, and the built-in modules that Debian keeps in
      `/usr/share/nodejs`. No npm and no global packages.
    - `Rscript` (4.2 or later): the packages in R's own `library` and `site-library` folders, where
      Debian's `r-cran-*` go, and the system's sans, serif, monospace and CJK fonts. Nothing comes
      from a personal library or `/usr/local/lib/R`.
    - Another binary: the file and its libraries, as `/usr/bin/NAME`. One that keeps its libraries
      in `../lib` goes with them to `/opt/NAME`.
    - A script: the file, if the image has the interpreter that its `#!` line names. A version
      manager's shim is refused.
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

        The image has Debian's essential packages, apt, and those in `apt`, with their dependencies
        but not their recommendations or manuals. `nodejs` and `r-base-core` add their languages. It
        is then adapted as `from_oci` describes.

        An apt downloads the packages and checks them against Debian's signed `Release`. On Debian
        that is the host's apt, with a private state and the `main` component. Elsewhere it is the
        one in the image `debian:13-slim`. For another release or mirror, set
        `AGENT_SANDBOX_DEBIAN_IMAGE` to an image that you trust: its apt runs with the host's
        network and proxy variables. No setting of that apt gets into the guest.

        The packages' scripts run in namespaces with no network, and see none of the host's files or
        processes. On the host they are the calling user, or `nobody` if that is root. They share
        the host's kernel, so **never take `apt` from a model or an untrusted user**. They cannot
        change user or owner, so a package that needs to can fail or skip that step: `postgresql`
        installs, but makes no default cluster.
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

        **Pulling.** A name without a registry is Docker Hub's. A tag is pulled once, so prune the
        image to follow it. A pull uses the host's proxy and certificates, and the login that
        `docker login` or `podman login` stored, also through a credential helper. No login leaves
        the host without TLS. A registry on loopback needs no TLS, and is the only kind that
        `AGENT_SANDBOX_DOWNLOADS=0` allows. If Podman's `policy.json`, `registries.conf` or
        `certs.d` has a rule for the image, `skopeo` must be installed, and pulls it. Of several
        architectures the host's is taken. Layers may be plain, gzip or zstd.

        **Trust.** Nothing in the image runs on the host. Each part is checked against its digest,
        and each name and link is resolved within the image. A name with `..`, or a layer at an
        address outside the registry, is refused. Owners, set-uid bits, extended attributes, devices
        and pipes are dropped. An image can still take over its own guest, so on a shared kernel use
        only images that you trust. The code can read every file, so keep secrets out.

        **What changes.** The image needs no Python, bash or particular libc. A copy of the host's
        Python is added under `/.sandbox`, whose `bin` goes last on the `PATH`.

        - `ENV` is kept, except `HOME`, `USER`, `LOGNAME`, `HOSTNAME` and `PWD`. A sandbox's `env`
          wins.
        - `USER`, `WORKDIR`, `ENTRYPOINT`, `CMD` and `VOLUME` are ignored.
        - The content of `/workspace`, `/outputs`, `/inputs`, `/tmp`, `/var/tmp`, `/run`, `/dev`,
          `/proc` and `/sys` is dropped.
        - In `/etc`, `hosts`, `hostname`, `resolv.conf`, `nsswitch.conf` and `mtab` are replaced.
          `passwd`, `group` and `gitconfig` are merged with ours, and `agent` replaces uid 1000.
        - `/bin/bash`, `/bin/sh`, the CA bundle and `/etc/os-release` are added where missing, and
          with bash the `C.UTF-8` locale. Other tools, such as `ls`, are not.

        **Which Python.** `run_code`, pip and `packages` use the first `python3`, or else `python`,
        on the image's `PATH`. Wheels are chosen for its version and libc, and come before its own
        packages. A virtual environment gets `include-system-site-packages`, without which pip could
        install nowhere. If the image has no Python, the host's is used. If its Python is older than
        3.9, is not CPython, or is a script, the host's is used and a warning is logged.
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
