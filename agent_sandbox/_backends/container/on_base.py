"""Has the engine build an Image on an OCI base. The build has no network: we bring the wheels."""

import io
import json
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from agent_sandbox._backends.container.engine import CONFINEMENT_OPTIONS, Engine
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._errors import ImageError, host_files
from agent_sandbox._images.image import Image
from agent_sandbox._images.packages import install
from agent_sandbox._images.python import Python, wheel_platform
from agent_sandbox._images.rootfs import PRELOADED_BY_DEFAULT, files_identity
from agent_sandbox._images.runtime import (
    etc_files,
    fingerprint,
    program_files,
    runtime_folder,
)
from agent_sandbox._provision.tools import ToolFailed

_HOME = "/usr/local/lib/sandbox"
_PYTHON = "/usr/local/bin/python"
# Our files arrive here, and a script then moves each to its place.
_STAGING_FOLDER = "/.sandbox"
_DESCRIBE_PYTHON = (
    "import os, platform, sys; assert sys.version_info >= (3, 11), sys.version; "
    "assert os.path.exists('/bin/bash'), 'there is no /bin/bash'; "
    "print(sys.version_info[1], platform.machine(), *platform.libc_ver())"
)


def identity_on_base(image: Image) -> object:
    recipe = {"recipe": Path(__file__).read_bytes()}
    return (
        fingerprint(_own_files() | recipe),
        sorted(image.packages),
        image.programs,
        files_identity(image),
    )


def build_on_base(engine: Engine, image: Image, base: str, tag: str, scratch: Path) -> None:
    python = _python_of(engine, base)
    packages = scratch / "packages"
    packages.mkdir()
    if image.packages:
        install(image.packages, python, packages)
    context = scratch / "context"
    context.mkdir()
    own = _own_files()
    own[f"root{_HOME}/agent_sandbox/_guest/image.json"] = _settings(engine, base)
    with writing_cache(), tarfile.open(context / "files.tar", "w") as archive:
        for place, source in (*own.items(), *_files(image, packages)):
            _add(archive, f"{_STAGING_FOLDER}/{place.lstrip('/')}", source)
    preload = [name for name in PRELOADED_BY_DEFAULT if (packages / name.split(".")[0]).is_dir()]
    script = [
        "python3",
        "-I",
        f"{_STAGING_FOLDER}/settle.py",
        *map(os.path.basename, image.programs),
    ]
    steps = (
        f"FROM {base}",
        "USER 0",
        "ADD files.tar /",
        f"RUN {json.dumps(script)}",
        f'LABEL agent-microvm.preload="{" ".join(preload)}"',
    )
    (context / "Dockerfile").write_text("\n".join(steps) + "\n")
    engine.call("build", "--network=none", *engine.build_options, f"--tag={tag}", context)


def _python_of(engine: Engine, base: str) -> Python:
    try:
        output = engine.call(
            "run",
            *CONFINEMENT_OPTIONS,
            *engine.run_options,
            "--entrypoint=python3",
            base,
            "-I",
            "-c",
            _DESCRIBE_PYTHON,
        )
    except ToolFailed as error:
        raise ImageError(
            f"{base} cannot be a base, or {engine.title} cannot run it. A base needs bash, and "
            f"Python 3.11 or later as `python3`. {error}"
        ) from None
    match output.split():
        case [minor, machine, "glibc", version]:
            glibc_minor = int(version.split(".")[1])
            return Python(minor=int(minor), platform=wheel_platform(machine, glibc_minor))
        case [minor, machine, *_]:
            return Python(minor=int(minor), platform=wheel_platform(machine, None))
    raise ToolFailed(f"the Python of {base} printed {output[:200]!r}")


def _settings(engine: Engine, base: str) -> bytes:
    """The guest program gives the code an environment of its own, and adds the image's to it."""
    described = engine.inspect(base) or {}
    config = described.get("Config") or {}
    environment = {}
    for variable in config.get("Env") or ():
        name, _, value = variable.partition("=")
        environment[name] = value
    environment.pop("HOME", None)
    if "PATH" in environment:
        environment["PATH"] += ":/workspace/.local/bin"
    return json.dumps({"environment": environment, "programs": {}}).encode()


def _own_files() -> dict[str, bytes]:
    program = program_files(_HOME, _PYTHON)
    return {
        "settle.py": (runtime_folder() / "recipes/settle.py").read_bytes(),
        **{f"root{place}": content for place, content in program.items()},
        **{f"defaults{place}": content for place, content in etc_files().items()},
    }


def _files(image: Image, packages: Path) -> Iterator[tuple[str, Path | bytes]]:
    own = ((f"files{place}", source) for place, source in image.files)
    for place, source in (("packages", packages), *own):
        if isinstance(source, bytes) or not source.is_dir():
            yield place, source
            continue
        for path in sorted(source.rglob("*")):
            # A direct_url.json can hold an index's address and password.
            is_private = source == packages and path.name in (".lock", "direct_url.json")
            if is_private or not path.is_file():
                continue
            if path.resolve().is_relative_to(source.resolve()):
                yield f"{place}/{path.relative_to(source).as_posix()}", path


def _add(archive: tarfile.TarFile, place: str, source: Path | bytes) -> None:
    member = tarfile.TarInfo(place.lstrip("/"))
    with host_files("read the image's files"):
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
    with file:
        # The content counts too, since a file on Windows has no mode.
        looks_executable = file.read(4).startswith((b"#!", b"\x7fELF"))
        has_execute_bit = isinstance(source, Path) and source.stat().st_mode & 0o100
        member.mode = 0o755 if looks_executable or has_execute_bit else 0o644
        member.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        archive.addfile(member, file)
