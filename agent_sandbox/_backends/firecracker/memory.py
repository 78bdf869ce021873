"""Snapshots a microVM's memory. Where it can, Firecracker writes only the pages that changed."""

from pathlib import Path

from agent_sandbox._backends import sparse
from agent_sandbox._backends.base import MachineFailed
from agent_sandbox._backends.layers import LayeredFile, Layers

NAME = "memory"
# These put the changes of a guest with over 3 GiB in the wrong place (upstream's #5705).
_FAULTY_VERSIONS = ("1.14.0", "1.14.1")

_has_exact_holes: dict[int, bool] = {}


class Memory:
    """All of its methods block."""

    def __init__(self, folder: Path, size: int, snapshot: Path | None, version: str) -> None:
        self._folder = folder
        self._size = size
        self._layers = Layers(folder / "layers", size, snapshot and snapshot / NAME)
        self._is_faulty = version.partition("-")[0] in _FAULTY_VERSIONS
        self._has_every_change = True
        self._is_diff = False

    def begin_snapshot(self) -> str:
        """Returns the type of snapshot to ask for."""
        self._is_diff = self._has_every_change and not self._is_faulty and self._can_read_diffs()
        # Firecracker forgets the changes as it writes them, so any failure from here loses some.
        self._has_every_change = False
        return "Diff" if self._is_diff else "Full"

    def end_snapshot(self, written: Path, into: Path) -> LayeredFile:
        if written.stat().st_size != self._size:
            raise MachineFailed("its snapshot's memory has the wrong size")
        if self._is_diff:
            self._layers.add(written)
        else:
            self._layers.add_whole(written)
        self._has_every_change = True
        return self._layers.link_into(into / "layers", NAME)

    def _can_read_diffs(self) -> bool:
        """Only its holes say which pages a diff leaves as they were."""
        device = self._folder.stat().st_dev
        if device not in _has_exact_holes:
            try:
                _has_exact_holes[device] = sparse.has_exact_holes(self._folder)
            except OSError:
                # A full disk then fails the snapshot itself, which the guest survives.
                return False
        return _has_exact_holes[device]
