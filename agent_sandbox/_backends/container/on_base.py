"""Has the engine build an Image on an OCI base. The build has no network: we bring the wheels."""

import io
import json
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from agent_sandbox._backends.container.engine import CONFINED, Engine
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

_HOME, _PYTHON = "/usr/local/lib/sandbox", "/usr/local/bin/python"
_DELIVERY = "/.sandbox"
_SURVEY = (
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


def build_on_base(engine: Engine, image: Image, base: str, tag: str, context: Path) -> None:
    python = _python_of(engine, base)
    (packages := context / "packages").mkdir()
    if image.packages:
        install(image.packages, python, packages)
    (context := context / "context").mkdir()
    own = _own_files() | {f"root{_HOME}/agent_sandbox/_guest/image.json": _settings(engine, base)}
    with writing_cache(), tarfile.open(context / "delivery.tar", "w") as delivery:
        for place, source in (*own.items(), *_files(image, packages)):
            _add(delivery, f"{_DELIVERY}/{place.lstrip('/')}", source)
    preload = [name for name in PRELOADED_BY_DEFAULT if (packages / name.split(".")[0]).is_dir()]
    settle = ["python3", "-I", f"{_DELIVERY}/settle.py", *map(os.path.basename, image.programs)]
    steps = (
        f"FROM {base}",
        "USER 0",
        "ADD delivery.tar /",
        f"RUN {json.dumps(settle)}",
        f'LABEL agent-microvm.preload="{" ".join(preload)}"',
    )
    (context / "Dockerfile").write_text("\n".join(steps) + "\n")
    engine.call("build", "--network=none", *engine.build_options, f"--tag={tag}", context)


def _python_of(engine: Engine, base: str) -> Python:
    try:
        said = engine.call(
            "run", *CONFINED, *engine.run_options, "--entrypoint=python3", base, "-I", "-c", _SURVEY
        )
    except ToolFailed as error:
        raise ImageError(
            f"{base} cannot be a base, or {engine.title} cannot run it. A base needs bash, and "
            f"Python 3.11 or later as `python3`. {error}"
        ) from None
    match said.split():
        case [minor, machine, "glibc", version]:
            glibc_minor = int(version.split(".")[1])
            return Python(minor=int(minor), platform=wheel_platform(machine, glibc_minor))
        case [minor, machine, *_]:
            return Python(minor=int(minor), platform=wheel_platform(machine, None))
    raise ToolFailed(f"the Python of {base} printed {said[:200]!r}")


def _settings(engine: Engine, base: str) -> bytes:
    """The guest program gives the code an environment of its own, and adds the image's to it."""
    variables = ((engine.inspect(base) or {}).get("Config") or {}).get("Env") or ()
    environment = dict(variable.partition("=")[::2] for variable in variables)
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
            # The second can hold an index's address and password.
            private = source == packages and path.name in (".lock", "direct_url.json")
            if path.is_file() and path.resolve().is_relative_to(source.resolve()) and not private:
                yield f"{place}/{path.relative_to(source).as_posix()}", path


def _add(delivery: tarfile.TarFile, place: str, source: Path | bytes) -> None:
    member = tarfile.TarInfo(place.lstrip("/"))
    with host_files("read the image's files"):
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
    with file:
        # By content too, since a file on Windows has no mode.
        runs = file.read(4).startswith((b"#!", b"\x7fELF"))
        runs |= isinstance(source, Path) and bool(source.stat().st_mode & 0o100)
        member.size, member.mode = file.seek(0, os.SEEK_END), 0o755 if runs else 0o644
        file.seek(0)
        delivery.addfile(member, file)
