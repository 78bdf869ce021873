"""One sandbox's checkpoints. Each holds only the pages that the one before it lacks.

Each also lists where all of its pages are, so a restore never walks the chain. All of this blocks.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agent_sandbox._backends.layers import LayeredFile
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._cache.pruning import building
from agent_sandbox._checkpoints import shared
from agent_sandbox._checkpoints.checkpoint import INPUTS, MEMORY, Checkpoint
from agent_sandbox._checkpoints.layered import Layered
from agent_sandbox._checkpoints.packing import Packer, packs_worth_keeping
from agent_sandbox._checkpoints.page_trees import Damaged, Entry, Pack, Tree, contents_of, scan
from agent_sandbox._checkpoints.unpacking import unpack
from agent_sandbox._store.layout import Conversation
from agent_sandbox._templates.template import Template

Base = Callable[[], Path] | None


@dataclass
class Parts:
    """What goes into a checkpoint. None of it may change while it is written.

    Attributes:
        files: Members of the `state` tree besides the memory, by name.
        inputs: A folder of the staged inputs.
        snapshot: The folder of a backend's snapshot.
        layered: The file of that snapshot which is in layers.
    """

    template: Template
    files: dict[str, Path] = field(default_factory=dict)
    inputs: Path | None = None
    snapshot: Path | None = None
    layered: LayeredFile | None = None


class _Known(NamedTuple):
    """What is needed of a stored tree, to build on it."""

    name: str
    entries: list[Entry]
    pages: Counter[Pack]


class Chain:
    def __init__(self, conversation: Conversation, scratch: Path, *, is_shared: bool) -> None:
        """A chain that `is_shared` must not depend on this host's cache."""
        self.conversation = conversation
        self._objects = conversation.objects
        self._is_shared = is_shared
        self._packer = Packer(conversation.objects, conversation.folder, scratch)
        self._state: _Known | None = None
        self._inputs: list[_Known] = []
        self._base: Path | None = None

    def write(self, checkpoint: Checkpoint, parts: Parts) -> None:
        """Store the parts, and name their trees in `checkpoint`."""
        self._objects.open()
        self._objects.check_present()
        self._forget_if_deleted()
        with writing_cache(), building():
            if self._is_shared:
                self._publish_template(checkpoint, parts.template)
            base = parts.template.base if checkpoint.memory is not None else None
            if base != self._base:
                self._base = base
                self._inputs = []
            self._write_trees(checkpoint, parts)
            if self._is_shared:
                checkpoint.write(self.conversation)

    def build_on(self, trees: Mapping[str, Tree], state: str | None, base: Path | None) -> None:
        """Go on from a checkpoint of this conversation that was just read."""
        known = {
            name: _Known(name, tree.entries, tree.pages_by_pack()) for name, tree in trees.items()
        }
        self._state = known.pop(state or "", None)
        self._inputs = list(known.values())
        self._base = base

    def _forget_if_deleted(self) -> None:
        if self._state and not self._objects.exists(
            self.conversation.name("trees", self._state.name)
        ):
            self._state = None
            self._inputs = []

    def _publish_template(self, checkpoint: Checkpoint, template: Template) -> None:
        memory = checkpoint.memory
        root = template.launcher.root
        if memory is None or root is None:
            return
        if not all(build.exists for build in template.builds):
            # The cache was removed under the guest, and its memory is of no use without the image.
            checkpoint.memory = None
            return
        memory.root = shared.publish(self.conversation, root)
        if template.base is not None:
            memory.base = shared.publish(self.conversation, template.base)

    def _write_trees(self, checkpoint: Checkpoint, parts: Parts) -> None:
        in_use: list[_Known] = []
        members = dict(parts.files)
        layered = None
        if parts.inputs is not None:
            checkpoint.inputs = self._write_inputs({INPUTS: parts.inputs}, in_use)
        if checkpoint.memory is not None and parts.snapshot is not None:
            contents = contents_of(parts.snapshot)
            if parts.layered is not None:
                contents.pop(parts.layered.name, None)
                layered = Layered(f"{MEMORY}-{parts.layered.name}", parts.layered, self._base)
            volume = {name: path for name, path in contents.items() if name.startswith(INPUTS)}
            if volume:
                checkpoint.memory.volume = self._write_inputs(volume, in_use)
            for name in contents.keys() - volume.keys():
                members[f"{MEMORY}-{name}"] = contents[name]
        self._inputs = in_use
        self._state = self._write_tree(scan(members), self._inputs, layered)
        checkpoint.state = self._state.name

    def _write_inputs(self, tops: Mapping[str, Path], in_use: list[_Known]) -> str:
        """An input is replaced but never changed, so equal entries have equal content."""
        files = scan(tops)
        candidates = [*in_use, *self._inputs]
        known = next((each for each in candidates if each.entries == list(files)), None)
        in_use.append(known or self._write_tree(files, candidates))
        return in_use[-1].name

    def _write_tree(
        self, files: Mapping[Entry, Path], inputs: list[_Known], layered: Layered | None = None
    ) -> _Known:
        earlier = {pack for known in inputs for pack in known.pages}
        if self._state is not None:
            earlier |= packs_worth_keeping(self._state.pages)
        index = None if self._base is None else shared.index_of(self._base)
        tree = self._packer.pack(files, earlier, index, layered)
        name = tree.write(self._objects, self.conversation.folder)
        return _Known(name, tree.entries, tree.pages_by_pack())


class Reader:
    """Makes one checkpoint's parts again. Each method raises `Damaged` if its part is."""

    def __init__(self, conversation: Conversation, checkpoint: Checkpoint, base: Base) -> None:
        self.trees: dict[str, Tree] = {}
        """Those that have been read, by name."""
        self._conversation = conversation
        self._checkpoint = checkpoint
        self._base = base
        self._inputs: Path | None = None

    def file(self, name: str, into: Path) -> Path | None:
        """None if the checkpoint has no such member."""
        self._unpack(self._checkpoint.state, into, lambda path: path == name)
        return into / name if (into / name).is_file() else None

    def inputs(self, into: Path) -> Path | None:
        if self._checkpoint.inputs is not None:
            self._unpack(self._checkpoint.inputs, into)
            self._inputs = into / INPUTS
            if not self._inputs.is_dir():
                raise Damaged
        return self._inputs

    def snapshot(self, into: Path) -> None:
        memory = self._checkpoint.memory
        assert memory is not None
        prefix = f"{MEMORY}-"
        self._unpack(self._checkpoint.state, into, lambda path: path.startswith(prefix))
        for path in list(into.iterdir()):
            path.rename(into / path.name.removeprefix(prefix))
        if memory.volume is not None:
            self._unpack(memory.volume, into)

    def _staged_twin(self, entry: Entry) -> Path | None:
        """A volume that is a folder holds hard links to the staged inputs, one level down."""
        relative = entry.path.split("/")[2:]
        if self._inputs is None or not entry.path.startswith(f"{INPUTS}/") or not relative:
            return None
        twin = self._inputs.joinpath(*relative)
        status = twin.stat() if twin.is_file() else None
        is_equal = status and (status.st_size, status.st_mtime_ns) == (entry.size, entry.mtime_ns)
        return twin if is_equal else None

    def _unpack(
        self, name: str | None, into: Path, only: Callable[[str], bool] = lambda path: True
    ) -> None:
        if name is None:
            raise Damaged
        objects = self._conversation.objects
        folder = self._conversation.folder
        if name not in self.trees:
            self.trees[name] = Tree.read(objects, folder, name)
        with writing_cache():
            unpack(
                objects,
                folder,
                self.trees[name],
                into,
                self._base,
                only=only,
                twin_of=self._staged_twin,
            )
