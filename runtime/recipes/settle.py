"""Runs once, as root, while an engine builds an image on an OCI base: settle.py PROGRAM...

It puts the folders that were delivered beside it in their places.
"""

import os
import pwd
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import cache_from_source
from pathlib import Path

DELIVERY = Path(__file__).parent
PYTHON = "/usr/local/bin/python"
PACKAGES = sysconfig.get_path("purelib")
WRITABLE = ("/workspace", "/outputs", "/tmp", "/run")


def move(name: str, into: str, *, replace: bool = True) -> None:
    for source in sorted((DELIVERY / name).rglob("*")):
        place = Path(into, source.relative_to(DELIVERY / name))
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
        os.chmod(folder, 0o1777)  # runc gives a tmpfs the mode of the folder that it covers
    os.makedirs("/inputs", exist_ok=True)
    if (spare := Path("/var/tmp")).resolve() != Path("/tmp").resolve():
        shutil.rmtree(spare, ignore_errors=True)
        spare.unlink(missing_ok=True)
        spare.parent.mkdir(exist_ok=True)
        spare.symlink_to("/tmp")


def link(program: str, place: str) -> None:
    if not (found := shutil.which(program)):
        sys.exit(f"The base image has no `{program}`. Use a base that has it.")
    if not os.path.exists(place):
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.symlink(found, place)


def add_user() -> None:
    if all(user.pw_uid != 1000 for user in pwd.getpwall()):
        for name in ("passwd", "group"):
            with open(f"/etc/{name}", "a") as table:
                print((DELIVERY / "defaults/etc" / name).read_text().splitlines()[-1], file=table)


def main() -> None:
    os.umask(0o022)
    link(sys.executable, PYTHON)
    if not os.path.samefile(sys.executable, PYTHON):
        sys.exit(f"The base image's `python3` is not its {PYTHON}. Make them the same.")
    for program in sys.argv[1:]:
        link(program, f"/usr/bin/{program}")
    for script in DELIVERY.glob("packages/bin/*"):
        if (content := script.read_bytes()).startswith(b"#!") and b"python" in content[:512]:
            # The line that starts it names the host's Python, and takes three if that is long.
            rest = content.split(b"\n", 3 if content.startswith(b"#!/bin/sh\n'''") else 1)[-1]
            script.write_bytes(b"#!%s\n%s" % (PYTHON.encode(), rest))
    make_mount_points()
    move("packages/bin", "/usr/local/bin")
    move("packages", PACKAGES)
    move("root", "/")
    add_user()
    move("defaults", "/", replace=False)
    move("files", "/")
    shutil.rmtree(DELIVERY)
    # The root will be read-only, and Python's own images come without bytecode.
    folders = {"/usr/local/lib/sandbox", sysconfig.get_path("stdlib"), PACKAGES}
    sources = {str(path) for folder in folders for path in Path(folder).rglob("*.py")}
    missing = "\n".join(path for path in sources if not os.path.exists(cache_from_source(path)))
    options = ("-qq", "--invalidation-mode=unchecked-hash", "-i", "-")
    # Unchecked, since some packages ship files that are not valid Python.
    subprocess.run([PYTHON, "-I", "-m", "compileall", *options], input=missing, text=True)


if __name__ == "__main__":
    main()
