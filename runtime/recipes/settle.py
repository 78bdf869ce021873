"""Runs once, as root, while an engine builds an image on an OCI base: settle.py PROGRAM...

It moves the folders that were copied in beside it to their places.
"""

import os
import pwd
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import cache_from_source
from pathlib import Path

STAGING = Path(__file__).parent
PYTHON = "/usr/local/bin/python"
PACKAGES = sysconfig.get_path("purelib")
WRITABLE = ("/workspace", "/outputs", "/tmp", "/run")


def move(name: str, into: str, *, replace: bool = True) -> None:
    for source in sorted((STAGING / name).rglob("*")):
        place = Path(into, source.relative_to(STAGING / name))
        if source.is_file() and (replace or not os.path.lexists(place)):
            refuse_if_hidden(place)
            place.parent.mkdir(parents=True, exist_ok=True)
            place.unlink(missing_ok=True)
            shutil.move(source, place)


def refuse_if_hidden(place: Path) -> None:
    for folder in (*WRITABLE, "/inputs", "/dev", "/proc", "/sys"):
        if place.parent.resolve().is_relative_to(folder):
            sys.exit(
                f"A link in the image leads {place} to where the sandbox's own {folder} would "
                "hide it. Choose another place, such as /opt."
            )


def make_mount_points() -> None:
    for folder in WRITABLE:
        os.makedirs(folder, exist_ok=True)
        os.chmod(folder, 0o1777)  # runc gives a tmpfs the mode of the folder that it covers.
    os.makedirs("/inputs", exist_ok=True)
    var_tmp = Path("/var/tmp")
    if var_tmp.resolve() != Path("/tmp").resolve():
        shutil.rmtree(var_tmp, ignore_errors=True)
        var_tmp.unlink(missing_ok=True)
        var_tmp.parent.mkdir(exist_ok=True)
        var_tmp.symlink_to("/tmp")


def link(program: str, place: str) -> None:
    found = shutil.which(program)
    if not found:
        sys.exit(f"The base image has no `{program}`. Use a base that has it.")
    if not os.path.exists(place):
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.symlink(found, place)


def add_user() -> None:
    if all(user.pw_uid != 1000 for user in pwd.getpwall()):
        for name in ("passwd", "group"):
            our_entry = (STAGING / "defaults/etc" / name).read_text().splitlines()[-1]
            with open(f"/etc/{name}", "a") as table:
                print(our_entry, file=table)


def fix_shebang(script: Path) -> None:
    """A script that the host's pip installed names the host's Python."""
    content = script.read_bytes()
    if content.startswith(b"#!") and b"python" in content[:512]:
        # For a long path, pip writes three lines that start it through the shell.
        shebang_lines = 3 if content.startswith(b"#!/bin/sh\n'''") else 1
        rest = content.split(b"\n", shebang_lines)[-1]
        script.write_bytes(b"#!%s\n%s" % (PYTHON.encode(), rest))


def main() -> None:
    os.umask(0o022)
    link(sys.executable, PYTHON)
    if not os.path.samefile(sys.executable, PYTHON):
        sys.exit(f"The base image's `python3` is not its {PYTHON}. Make them the same.")
    for program in sys.argv[1:]:
        link(program, f"/usr/bin/{program}")
    for script in STAGING.glob("packages/bin/*"):
        fix_shebang(script)
    make_mount_points()
    move("packages/bin", "/usr/local/bin")
    move("packages", PACKAGES)
    move("root", "/")
    add_user()
    move("defaults", "/", replace=False)
    move("files", "/")
    shutil.rmtree(STAGING)
    # The root will be read-only, and Python's own images come without bytecode.
    folders = {"/usr/local/lib/sandbox", sysconfig.get_path("stdlib"), PACKAGES}
    sources = {str(path) for folder in folders for path in Path(folder).rglob("*.py")}
    missing = "\n".join(path for path in sources if not os.path.exists(cache_from_source(path)))
    options = ("-qq", "--invalidation-mode=unchecked-hash", "-i", "-")
    # Failures are ignored, since some packages ship files that are not valid Python.
    subprocess.run([PYTHON, "-I", "-m", "compileall", *options], input=missing, text=True)


if __name__ == "__main__":
    main()
