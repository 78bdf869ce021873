"""Makes and reads small trees. A link is a tuple of its target, and a program begins with `#!`."""

import os
import subprocess

from agent_sandbox._protocol import trees
from agent_sandbox._workspace.reading import read_changes
from agent_sandbox._workspace.versions import Signer


def write(top, tree):
    top.mkdir(parents=True, exist_ok=True)
    for name, content in tree.items():
        path = top / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            path.symlink_to(content[0])
        else:
            path.write_bytes(content)
            path.chmod(0o755 if content.startswith(b"#!") else 0o644)
    return top


def read(top):
    """Empty folders and `.git` are left out."""
    tree = {}
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (os.path.join(folder, name) for name in (*folders, *files) if name != ".git"):
            if os.path.islink(path):
                tree[os.path.relpath(path, top)] = (os.readlink(path),)
            elif os.path.isfile(path):
                with open(path, "rb") as file:
                    tree[os.path.relpath(path, top)] = file.read()
    return tree


def git(top, *arguments, **options):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    command = ["git", *identity, "-c", "protocol.file.allow=always", "-C", top, *arguments]
    return os.fsdecode(
        subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout
    )


def repository(top, tree):
    write(top, tree)
    git(top, "init", "-q", "-b", "main")
    git(top, "add", "--force", ".")
    git(top, "commit", "-qm", "first")
    return top


def _parts(content):
    if isinstance(content, tuple):
        return 0o120000, os.fsencode(content[0])
    return (0o100755 if content.startswith(b"#!") else 0o100644), content


def stream(old, new):
    """What a guest sends when its tree has gone from `old` to `new`."""
    signer = Signer()
    parts = []
    for path in old.keys() | new.keys():
        version = ""
        if path in old:
            mode, data = _parts(old[path])
            version = signer.version_of(path, trees.blob_of(mode, len(data), [data]))
        mode, data = _parts(new[path]) if path in new else (0, b"")
        parts += [trees.header(trees.Entry(path, mode, 0, len(data))), data, trees.trailer(version)]
    return b"".join([*parts, trees.END])


def changes_between(old, new, file):
    file.write_bytes(stream(old, new))
    return read_changes(file)
