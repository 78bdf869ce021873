"""The description of a guest's root file system."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._images.origins import Debian, Origin, oci_origin

# It never backtracks into a version: a stranger's save or script may name the packages.
_REQUIREMENT = re.compile(
    r"[A-Za-z0-9][\w.-]*(\[[\w.,\s-]+\])?(?>\s*[<>=!~]=?=?\s*[\w.*+!]+\s*,?)*"
)
_MODULE = re.compile(r"[A-Za-z_]\w*(\.\w+)*")
_PROGRAM = re.compile(r"[^\0]+")
_APT_PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]*[a-z0-9+](=[0-9][A-Za-z0-9.+~:-]*)?")
_HIDDEN_BY_MOUNTS = {"workspace", "outputs", "inputs", "tmp", "run", "dev", "proc", "sys"}
_LANGUAGE_OF_PROGRAM = {"node": "javascript", "Rscript": "r"}
_PROGRAM_OF_APT = {"nodejs": "node", "npm": "node", "r-base": "Rscript", "r-base-core": "Rscript"}

_Files = Mapping[str, str | os.PathLike[str] | bytes]


@dataclass(frozen=True, init=False)
class Image:
    """The host's Python and usual tools, with more of either. Making one builds nothing.

    `packages` are installed from wheels. `preload` names the modules that every sandbox finds
    already imported; by default, those of numpy, pandas and matplotlib that the image has.
    `programs` are taken from the host's PATH. `files` maps a guest path to a host path or bytes.
    """

    packages: tuple[str, ...]
    preload: tuple[str, ...] | None
    programs: tuple[str, ...]
    files: tuple[tuple[str, Path | bytes], ...]
    _origin: Origin | None

    def __init__(
        self,
        packages: Iterable[str] = ("numpy", "pandas", "matplotlib", "openpyxl"),
        *,
        preload: Iterable[str] | None = None,
        programs: Iterable[str] = (),
        files: _Files | None = None,
    ) -> None:
        vars(self).update(
            packages=_names("packages", packages, _REQUIREMENT, "'pandas' or 'pandas>=2'"),
            preload=None if preload is None else _names("preload", preload, _MODULE, "'scipy.io'"),
            programs=_names("programs", programs, _PROGRAM, "'node'"),
            files=_files({} if files is None else files),
            _origin=None,
        )

    @classmethod
    def minimal(cls) -> Self:
        """Python, bash and the usual tools. Building it needs no network."""
        return cls(packages=())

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
        """The host's release of Debian with the `apt` packages, and `packages` for its Python.

        `programs` names programs that it has, to be checked for and offered to the model.
        """
        origin = Debian(_names("apt", apt, _APT_PACKAGE, "'gcc' or 'make=4.3-4.1'"))
        return cls(packages, preload=preload, programs=programs, files=files)._on(origin)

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
        """A container image, by its name in a registry or the path of an archive or a layout.

        `programs` names programs that it has, to be checked for and offered to the model.
        """
        origin = oci_origin(reference_or_archive)
        return cls(packages, preload=preload, programs=programs, files=files)._on(origin)

    def _on(self, origin: Origin) -> Self:
        """Only for an image that is still being made."""
        vars(self).update(_origin=origin)
        return self

    @property
    def _apt(self) -> tuple[str, ...]:
        apt = self._origin.apt if isinstance(self._origin, Debian) else ()
        return tuple(package.partition("=")[0] for package in apt)

    @property
    def _named_programs(self) -> tuple[str, ...]:
        return (*(_PROGRAM_OF_APT[p] for p in self._apt if p in _PROGRAM_OF_APT), *self.programs)

    @property
    def languages(self) -> tuple[str, ...]:
        """What `run_code` takes as its `language` in this image."""
        names = {os.path.basename(program) for program in self._named_programs}
        return ("python", "bash", *(v for k, v in _LANGUAGE_OF_PROGRAM.items() if k in names))


def _names(argument: str, values: object, form: re.Pattern[str], example: str) -> tuple[str, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InvalidArgumentError(f"Image's {argument} must be a list, not {values!r}.")
    names = tuple(values)
    for name in names:
        if not isinstance(name, str) or not form.fullmatch(name):
            raise InvalidArgumentError(
                f"{name!r} cannot be one of Image's {argument}. Write it like {example}."
            )
    return names


def _files(files: object) -> tuple[tuple[str, Path | bytes], ...]:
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
