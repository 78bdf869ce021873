"""A conversation with a history, and workers that each have a pool and a tool of their own."""

import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from agent_sandbox import Pool, Store
from agent_sandbox._agents.history import History
from agent_sandbox._agents.runs import Caller, Run
from agent_sandbox._agents.tool import CodeTool


@dataclass
class Chat:
    """What a framework keeps of a conversation. `marks` of None is a framework with no history."""

    thread: str | None = "ann"
    marks: list | None = field(default_factory=list)
    agent: str = "agent"

    def caller(self, **history):
        if self.marks is not None:
            history = {"marks": list(self.marks), "on_mark": self.marks.append} | history
        run = Run("tests", nested=False)
        return Caller(run, (self.agent,), self.thread, history=History(**history))

    def rewound(self, calls):
        return replace(self, marks=self.marks[:calls])


class Worker:
    def __init__(self, options):
        self.pool = options["pool"]
        self.tool = CodeTool(**options)

    def reply(self, chat, code, **history):
        call = self.tool.parse({"code": code}, chat.caller(**history))
        return call.finish(call.decide())

    def __call__(self, chat, code, **history):
        return self.reply(chat, code, **history).result

    def stop(self):
        self.pool.close()


@pytest.fixture
def make_chat():
    return Chat


@pytest.fixture
def chat():
    return Chat()


@pytest.fixture(scope="session")
def images_stored_earlier(tmp_path_factory):
    return tmp_path_factory.mktemp("stored-images")


@pytest.fixture
def store(request, tmp_path, images_stored_earlier):
    """Storing an image takes seconds, so a store starts with those of earlier tests."""
    shared = tmp_path / "store/shared"
    if request.node.get_closest_marker("empty_store") is None:
        shared.parent.mkdir(mode=0o700)
        _link_images(images_stored_earlier, shared)
    yield Store(shared.parent)
    _link_images(shared, images_stored_earlier)


def _link_images(source, target):
    for image in (record.parent for record in source.glob("*/tree")):
        if not (target / image.name).exists():
            shutil.copytree(image, target / image.name, copy_function=os.link)


@pytest.fixture
def make_worker(options, store):
    with ExitStack() as stack:

        def make(pool=None, **changes):
            pool = stack.enter_context(pool or Pool(warm=0))
            return Worker(options | {"store": store, "pool": pool} | changes)

        yield make


@pytest.fixture
def worker(make_worker):
    return make_worker()


@pytest.fixture
def stored(store):
    """The files of one kind, such as "packs", that the conversations have, oldest first."""

    def find(kind):
        found = Path(store.location).glob(f"conversations/*/{kind}/*")
        return sorted(found, key=lambda path: path.stat().st_mtime_ns)

    return find
