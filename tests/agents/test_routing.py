"""Who gets which sandbox, as a table. No guest is started."""

import json
import subprocess
import sys

import pytest

from agent_sandbox import Image, Policy, Secret
from agent_sandbox._agents.routing import (
    AgentFacts,
    CallFacts,
    SandboxKey,
    child_path,
    route,
    scope_keys,
)
from agent_sandbox._agents.tool_config import ToolConfig


def path(*keys, entry_id="1"):
    """None stands for a scope without a key."""
    segments = ()
    for key in keys:
        segments = child_path(segments, key, entry_id)
    return segments


def agent(name="lead", run_id="r1", **facts):
    return AgentFacts(name, run_id, **facts)


def key_of(**facts):
    return route(CallFacts("c1", "digest", **facts)).key


def digest(policy=None, **options):
    return ToolConfig("run_code", policy, options).digest


ANN = path("ann")
KEYLESS = path(None)
TEMPORARY = ("call", "c1")
RUN = ("run", "r1", "lead")


@pytest.mark.parametrize(
    ("facts", "holder", "problem"),
    [
        ({}, TEMPORARY, None),
        ({"scope": KEYLESS}, ("application",), None),
        ({"scope": ANN}, ("application",), None),
        ({"scope": KEYLESS, "scope_has_ended": True}, TEMPORARY, None),
        ({"scope": KEYLESS, "scope_has_ended": True, "per": "scope"}, TEMPORARY, None),
        ({"scope": KEYLESS, "scope_has_ended": True, "agent": agent()}, TEMPORARY, None),
        ({"per": "call", "scope": ANN, "agent": agent()}, TEMPORARY, None),
        ({"per": "scope", "agent": agent()}, TEMPORARY, "no scope"),
        ({"per": "scope", "scope": ANN, "agent": agent(is_top=False)}, ("scope",), None),
        ({"per": "scope", "scope": ANN, "is_unknown": True}, ("scope",), None),
        ({"scope": ANN, "is_unknown": True}, TEMPORARY, "unknown agent"),
        ({"agent": agent()}, RUN, None),
        ({"agent": agent(), "scope": KEYLESS}, RUN, None),
        ({"agent": agent(), "scope": path("ann", None)}, RUN, None),
        ({"agent": agent(run_has_ended=True), "scope": ANN}, TEMPORARY, None),
        ({"agent": agent(), "scope": ANN}, ("conversation", "lead"), None),
        ({"agent": agent(thread="t"), "scope": ANN}, ("conversation", "lead"), None),
        ({"agent": agent(thread="t")}, ("thread", "t", "lead"), None),
        ({"agent": agent(thread="t"), "scope": KEYLESS}, ("thread", "t", "lead"), None),
        ({"agent": agent(thread="t", is_top=False)}, RUN, None),
        ({"agent": agent(is_top=False), "scope": ANN}, RUN, None),
        ({"agent": agent(thread="t", conversation_is_taken=True), "scope": ANN}, RUN, None),
        ({"agent": agent(has_run_sandbox=True), "scope": ANN}, RUN, None),
    ],
)
def test_each_caller_gets_its_holder(facts, holder, problem):
    routed = route(CallFacts("c1", "digest", **facts))
    assert routed.key == SandboxKey(facts.get("scope", ()), holder[0], holder[1:], "digest")
    assert routed.problem == problem
    assert SandboxKey.from_json(routed.key.to_json()) == routed.key


def test_a_conversations_key_holds_no_random_id():
    for facts in ({"scope": path("ann", "research")}, {}):
        first = route(CallFacts("c1", "digest", agent=agent(run_id="r1", thread="t"), **facts))
        later = route(CallFacts("c2", "digest", agent=agent(run_id="r2", thread="t"), **facts))
        assert first == later
    assert path("ann", entry_id="1") == path("ann", entry_id="2")


def test_no_two_callers_collide_however_they_are_named():
    names = ["1", "id:1", "key:1", "a", "b", "a/b", "a:b", "a\0b", 'a", "b', "lead", "run", "c1"]
    names += ["\U0001f600", chr(0xD83D) + chr(0xDE00)]
    keys = [key_of(), key_of(scope=KEYLESS), key_of(scope=path("a", "b"))]
    for name in names:
        keys += [
            key_of(scope=path(name)),
            key_of(scope=path(name), per="scope"),
            key_of(scope=path(name, None)),
            key_of(scope=path(None, name)),
            key_of(scope=ANN, agent=agent(name)),
        ]
        for other in names:
            keys += [key_of(agent=agent(name, other)), key_of(agent=agent(name, thread=other))]
    assert len(set(keys)) == len(keys)
    assert [SandboxKey.from_json(key.to_json()) for key in keys] == keys


def test_a_path_gives_back_the_keys_as_they_were_given():
    assert scope_keys(path("id:1", None, "key:a", "key:a")) == ("id:1", "key:a")


def test_only_a_holder_that_outlives_a_keyless_scope_has_one_loss_key_for_all_of_them():
    first = path("ann", None, entry_id="1")
    second = path("ann", None, entry_id="2")
    thread = agent(thread="t")
    loss_key = key_of(scope=first, agent=thread).loss_key()
    assert loss_key == key_of(scope=second, agent=thread).loss_key()
    assert loss_key != key_of(scope=path("bob", None), agent=thread).loss_key()
    assert key_of(scope=first).loss_key() != key_of(scope=second).loss_key()


def test_each_option_that_shapes_a_sandbox_changes_the_digest(tmp_path):
    digests = [
        digest(),
        digest(Policy(timeout=60)),
        digest(Policy(timeout=5)),
        digest(Policy(secrets={"KEY": Secret("one", ["a.example.com"])})),
        digest(Policy(secrets={"KEY": Secret("one", ["b.example.com"])})),
        digest(image=Image.minimal()),
        digest(image=Image.debian()),
        digest(image=Image.debian(["gcc"])),
        digest(image=Image.from_oci("python:3.12")),
        digest(image=Image(files={"/opt/a": b"1"})),
        digest(image=Image(files={"/opt/a": b"2"})),
        digest(backend="gvisor"),
        digest(inputs={"a": b"1"}),
        digest(inputs={"a": b"2"}),
        digest(inputs={"a": tmp_path}),
        digest(outputs=tmp_path),
    ]
    assert len(set(digests)) == len(digests)
    assert digest(gate=print, audit=print, per="scope") == digest()


def test_the_digest_owes_nothing_to_a_secrets_value():
    policies = [Policy(secrets={"KEY": Secret(value, ["example.com"])}) for value in "ab"]
    assert digest(policies[0]) == digest(policies[1])


def test_a_conversation_has_the_same_key_in_another_process():
    program = """
from agent_sandbox import Policy, Secret, scope
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.runs import Caller, Run
from agent_sandbox._agents.tool_config import ToolConfig

secrets = {name: Secret("hunter2", ["example.com"]) for name in {"A", "B", "C", "D"}}
policy = Policy(timeout=5, memory_mb=256, network=["example.com"], secrets=secrets)
tool = ToolConfig("run_code", policy, {"inputs": dict.fromkeys({"a", "b", "c", "d"}, b"")})
with scope("ann"):
    print(CallContext(tool, Caller(Run("tests", nested=False), ("lead",)))._route().to_json())
"""
    first, second = (subprocess.check_output([sys.executable, "-c", program]) for _ in range(2))
    assert first == second
    assert json.loads(first)[:3] == [["key:ann"], "conversation", ["lead"]]
