import json

import pytest

from agent_sandbox import Image, Policy, Sandbox


class Log:
    """An audit file, as its reader sees it."""

    def __init__(self, path):
        self.path = path

    def __fspath__(self):
        return str(self.path)

    def events(self, *kinds):
        events = [json.loads(line) for line in self.path.read_text().splitlines()]
        return [event for event in events if not kinds or event["event"] in kinds]

    def kinds(self):
        return [event["event"] for event in self.events()]


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "logs" / "audit.jsonl")


@pytest.fixture
def audited():
    """Makes gVisor sandboxes that close with the test."""
    made = []

    def make(audit, *, limits=None, **arguments):
        policy = Policy(memory_mb=256, **limits or {})
        made.append(
            Sandbox(policy, image=Image.minimal(), backend="gvisor", audit=audit, **arguments)
        )
        return made[-1]

    yield make
    for sandbox in made:
        sandbox.close()
