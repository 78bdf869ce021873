"""A conversation's policy, inputs and outputs on another worker, and what must not go along."""

import errno
from pathlib import Path

import pytest

from agent_sandbox import InvalidArgumentError, Policy, Sandbox, Secret, scope
from agent_sandbox._agents import scope_memory
from agent_sandbox._agents.narrowing import narrowed, restricted
from agent_sandbox._agents.routing import child_path
from agent_sandbox._checkpoints.encoder import zstd
from agent_sandbox._files import exports, staging
from agent_sandbox._files.input_updates import InputsDoNotFit

LIST = "import os; sorted(os.listdir('/inputs'))"


@pytest.fixture
def key(request):
    return request.node.nodeid


@pytest.fixture
def restarted(make_worker, key):
    """A new worker, in a process that remembers nothing of the scope."""

    def make(**changes):
        scope_memory.forget(child_path((), key, ""))
        return make_worker(**changes)

    return make


@pytest.mark.slow
def test_inputs_go_along_and_can_be_replaced(restarted, chat, key, tmp_path):
    upload = tmp_path / "upload.txt"
    upload.write_text("first")
    a = restarted()
    with scope(key, inputs=[upload]):
        a(chat, "x = 1")
    upload.unlink()
    with scope(key, inputs={"b.txt": b"second"}):
        assert restarted()(chat, LIST).value == "['b.txt', 'upload.txt']"
    read = "open('/inputs/upload.txt').read(), open('/inputs/b.txt').read()"
    with scope(key):
        # Inputs belong to the conversation, so they are there after going back too.
        result = restarted()(chat.rewound(0), read, older_marks=list)
    assert (result.value, result.notes) == ("('first', 'second')", [])
    with scope(key, inputs={"upload.txt": b"newer"}):
        restarted()(chat, "1")
    with scope(key):
        result = a(chat, f"x, {read}")
    assert (result.value, result.state_lost) == ("(1, 'newer', 'second')", False)


@pytest.mark.slow
def test_a_turn_without_a_call_is_stored_too(restarted, chat, key, store):
    with scope(key, inputs={"a.txt": b"a", "b.txt": b"b"}, store=store):
        pass
    worker = restarted()
    with scope(key, policy=Policy(visible_inputs=["a*"])):
        pass
    del worker
    with scope(key):
        assert restarted()(chat, LIST).value == "['a.txt']"


@pytest.mark.slow
def test_a_stored_policy_narrows(restarted, chat, key):
    inputs = {"public.txt": b"a", "private.txt": b"b"}
    with scope(key, policy=Policy(visible_inputs=["public*"], timeout=7)):
        restarted(inputs=inputs)(chat, "x = 1")
    events = []
    with scope(key):
        result = restarted(inputs=inputs, audit=events.append)(chat, f"{LIST}, x")
    assert (result.value, result.state_lost) == ("(['public.txt'], 1)", False)
    assert [event["timeout"] for event in events if event["event"] == "call"] == [7]


@pytest.mark.slow
def test_a_stored_policy_grants_nothing_and_holds_no_secret(restarted, chat, key, store):
    value = "sk-never-in-the-store-0123456789"
    secrets = {"API_KEY": Secret(value, hosts=["localhost:9"])}
    with scope(key, policy=Policy(network=["localhost:9"], secrets=secrets, timeout=500)):
        first = restarted()
        first(chat, "import os; held = os.environ['API_KEY']")
    first.stop()
    events = []
    with scope(key):
        restarted(audit=events.append)(chat, "1")
    (policy,) = (event["policy"] for event in events if event["event"] == "start")
    assert not policy.get("network")
    assert not policy.get("secrets")
    assert policy["timeout"] == 60
    for path in Path(store.location).glob("conversations/*/*/*"):
        assert value.encode() not in _plain(path), path


def _plain(path):
    """A file's content, with that of the compressed blocks at its start."""
    data = rest = path.read_bytes()
    blocks = []
    while rest.startswith(b"\x28\xb5\x2f\xfd"):
        reader = zstd.ZstdDecompressor()
        blocks.append(reader.decompress(rest))
        rest = reader.unused_data
    return data + b"".join(blocks)


@pytest.mark.parametrize(
    "stored",
    [
        {"timeout": 900.0, "cpus": 8, "memory_mb": 9000, "disk_mb": 8000, "max_processes": 9000},
        {"network": ["example.com"], "private_hosts": ["db"], "allow_install": ["*"]},
        {"allow_programs": None, "max_lifetime": None, "min_isolation": None},
        {"visible_inputs": ["*"], "secrets": {"KEY": {"hosts": ["b.example"], "header": "X"}}},
    ],
)
def test_no_stored_field_widens(stored):
    secrets = {"KEY": Secret("a-value", hosts=["a.example"])}
    policy = Policy(allow_programs=["ls"], max_lifetime=5, min_isolation="microvm", secrets=secrets)
    current = narrowed(narrowed(None, Policy(visible_inputs=["a*"])), policy)
    result = restricted(current, stored)
    assert not result.shows("b.txt")
    for name in Policy.model_fields.keys() - {"secrets", "visible_inputs"}:
        assert getattr(result.policy, name) == getattr(current.policy, name)
    assert list(result.policy.secrets) == ([] if "secrets" in stored else ["KEY"])


@pytest.mark.slow
def test_a_state_that_has_seen_a_hidden_input_is_not_restored(restarted, chat, key, options, store):
    with scope(key, inputs={"private.txt": b"private"}):
        code = "import shutil; copy = open(shutil.copy('/inputs/private.txt', '.')).read()"
        checkpoint = restarted()(chat, code).checkpoint
    with scope(key, policy=Policy(visible_inputs=["public*"])):
        result = restarted()(chat, f"{LIST}, os.listdir(), 'copy' in globals()")
    assert (result.value, result.state_lost) == ("([], [], False)", True)
    sandbox = Sandbox(Policy(visible_inputs=["public*"]), image=options["image"], store=store)
    with pytest.raises(InvalidArgumentError, match="visible_inputs"):
        sandbox.restore(checkpoint)


@pytest.mark.slow
def test_a_conversation_replaces_its_own_files_and_nobody_elses(
    restarted, chat, make_chat, key, tmp_path, monkeypatch
):
    # The worker that goes back then starts before the last call's checkpoint is written.
    monkeypatch.setattr("agent_sandbox._agents.checkpoint_writer._DELAY_SECONDS", 2)
    outputs = tmp_path / "outputs"
    write = "open('/outputs/report.txt', 'w').write({!r})".format
    with scope(key, outputs=outputs):
        restarted()(chat, write("one"))
    with scope(key):
        restarted()(chat, write("two"))
    with scope(key):
        restarted()(chat.rewound(1), write("three"))
    with scope(f"{key}-bob", outputs=outputs):
        restarted()(make_chat(), write("bob's"))
    contents = {path.name: path.read_text() for path in outputs.iterdir()}
    assert contents == {"report.txt": "three", "report-1.txt": "bob's"}


@pytest.mark.slow
def test_the_limit_on_outputs_holds_across_workers(restarted, chat, key, tmp_path):
    write = "open('/outputs/{}', 'wb').write(bytes(700_000))".format
    with scope(key, outputs=tmp_path / "outputs", policy=Policy(max_outputs_mb=1)):
        restarted()(chat, write("a"))
    with scope(key):
        result = restarted()(chat, write("b"))
    assert "max_outputs_mb" in result.render()
    assert [path.name for path in (tmp_path / "outputs").iterdir()] == ["a"]


@pytest.mark.slow
def test_an_outputs_folder_that_the_key_does_not_vouch_for_is_not_used(
    restarted, chat, key, tmp_path, stored
):
    with scope(key, outputs=tmp_path / "outputs"):
        restarted()(chat, "1")
    (record,) = (path for path in stored("scopes") if not path.suffix)
    record.write_bytes(record.read_bytes().replace(b'/outputs"', b'/elsewhere"'))
    with scope(key):
        result = restarted(outputs=tmp_path / "common")(chat, "open('/outputs/a', 'w').write('a')")
    assert [file.host_path for file in result.files] == [None]
    assert "do not reach the user" in result.render()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["another conversation", "another agent"])
def test_a_forged_history_opens_nothing(worker, make_chat, victim):
    own = make_chat(thread="mallory")
    other = make_chat() if victim == "another conversation" else make_chat("mallory", agent="admin")
    stolen = worker(other, "secret = 'theirs'; open('theirs', 'w').close()").checkpoint
    mine = worker(own, "1").checkpoint
    forgeries = [stolen, mine[:33] + stolen[33:], f"../../{stolen[:32]}/calls/{stolen}", "\0"]
    for forged in forgeries:
        own.marks.append(own.marks[-1]._replace(state=forged))
        result = worker(own, "import os; 'secret' in globals(), os.listdir()")
        assert (result.value, result.state_lost) == ("(False, [])", True)


@pytest.mark.slow
def test_an_input_is_put_back_after_another_worker_has_replaced_it(worker, chat, key, store):
    read = "open('/inputs/a.txt').read()"
    with scope(key, inputs={"a.txt": b"first"}):
        worker(chat, read)
    with scope(key, inputs={"a.txt": b"second"}, store=store):
        pass
    with scope(key):
        assert worker(chat, read).value == "'second'"
    with scope(key, inputs={"a.txt": b"first"}):
        assert worker(chat, read).value == "'first'"


@pytest.mark.slow
def test_an_input_that_did_not_fit_is_added_in_a_later_turn(
    worker, chat, key, tmp_path, monkeypatch
):
    async def refuse(*_):
        raise InputsDoNotFit("There is no room.")

    read = "open('/inputs/a.txt').read()"
    upload = tmp_path / "a.txt"
    upload.write_text("first")
    with scope(key, inputs=[upload]):
        worker(chat, read)
    upload.write_text("second")
    with monkeypatch.context() as patch, scope(key, inputs=[upload]):
        patch.setattr(staging, "update_guest", refuse)
        assert "as it was before" in worker.reply(chat, read).text
    with scope(key):
        assert worker(chat, read).value == "'second'"


@pytest.mark.slow
def test_outputs_that_are_owed_are_delivered_by_the_next_worker(
    make_worker, chat, tmp_path, monkeypatch
):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    outputs = tmp_path / "outputs"
    with monkeypatch.context() as patch:
        patch.setattr(exports, "pending_file", no_space)
        first = make_worker(outputs=outputs)(chat, "open('/outputs/a', 'w').write('owed')")
    assert [file.host_path for file in first.files] == [None]
    result = make_worker(outputs=outputs)(chat, "1")
    assert [file.host_path for file in result.files] == [outputs / "a"]
    assert (outputs / "a").read_text() == "owed"


@pytest.mark.slow
def test_a_removed_input_stays_removed_on_every_worker(restarted, store, chat, key):
    first = restarted()
    with scope(key, inputs={"old": b"1", "kept": b"2"}):
        first(chat, "1")
    with scope(key, inputs={"old": None}, store=store):
        pass
    for marks in (chat, chat.rewound(1)):
        worker = restarted()
        with scope(key):
            assert worker(marks, LIST).value == "['kept']"
