"""The layer under every image: the host's Python and its usual tools, copied by allow-list."""

import json
from pathlib import Path

from agent_sandbox._cache.cache import cached, digest, file_fingerprints, progress
from agent_sandbox._images.host_python import (
    add_python,
    host_interpreter,
    host_stdlib,
    python_libraries,
)
from agent_sandbox._images.host_tools import add_tools, find_tools, git_helpers
from agent_sandbox._images.runtime import recipes_digest
from agent_sandbox._images.tree import STDLIB, Tree, system_libraries, system_library_folder

# Wheels may link against these libraries without bundling them.
_WHEEL_LIBRARIES = (
    "libstdc++.so.6",
    "libgcc_s.so.1",
    "libgomp.so.1",
    "libz.so.1",
    "libexpat.so.1",
    "libm.so.6",
    "libdl.so.2",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
    "libresolv.so.2",
)


def base_layer() -> Path:
    """Return the cache entry of the base layer, building it if necessary."""
    tools = find_tools()
    sources = [
        recipes_digest("base", "host_python", "host_tools", "patchelf", "scripts"),
        list(tools),
        file_fingerprints([host_interpreter(), host_stdlib() / "os.py", *tools.values()]),
    ]

    def list_libraries(entry: Path) -> None:
        found = {*python_libraries().values(), *_tool_libraries(tools).values()}
        (entry / "list.json").write_text(json.dumps(sorted(map(str, found))))

    def build(entry: Path) -> None:
        progress("Copying this host's Python and tools into an image")
        tree = Tree(entry)
        add_python(tree)
        tree.compile(STDLIB)
        add_tools(tree, tools)
        tree.copy_libraries(_tool_libraries(tools))
        for library in wheel_libraries():
            tree.copy(library)
        tree.make_world_readable()

    # The libraries are part of the key too, so that a security update to one rebuilds the layer.
    listing = cached("libraries", digest(sources), list_libraries) / "list.json"
    libraries = file_fingerprints(map(Path, json.loads(listing.read_text())))
    return cached("layers", digest("base", sources, libraries), build)


def wheel_libraries() -> list[Path]:
    folder = system_library_folder()
    return [folder / name for name in _WHEEL_LIBRARIES if (folder / name).exists()]


def _tool_libraries(tools: dict[str, Path]) -> dict[str, Path]:
    return system_libraries([*tools.values(), *git_helpers(), *wheel_libraries()])
