"""A conversation's sandbox on several workers, and back in time."""

import os
import signal
import threading
import time

import pytest

from agent_sandbox import Policy, Pool, Sandbox, scope
from agent_sandbox._sandbox.checkpointing import Checkpoints

COUNT = 'n = globals().get("n", 0) + 1; n'


@pytest.mark.slow
@pytest.mark.parametrize("has_history", [True, False])
def test_a_counter_counts_across_workers(backend, make_worker, make_chat, has_history):
    chat = make_chat(marks=[] if has_history else None)
    a, b = make_worker(), make_worker()
    results = [worker(chat, COUNT) for worker in (a, a, b, a, b)]
    assert [result.value for result in results] == ["1", "2", "3", "4", "5"]
    assert not any(result.state_lost or result.notes for result in results)
    assert len({result.checkpoint for result in results}) == 5


def test_without_a_store_each_wrong_state_is_told(make_worker, chat):
    a, b = make_worker(store=None), make_worker(store=None)
    results = [worker(chat, COUNT) for worker in (a, a, b, b, a)]
    assert [result.value for result in results] == ["1", "2", "1", "2", "3"]
    assert [result.state_lost for result in results] == [False, False, True, False, True]
    assert "fresh sandbox" in results[2].render()
    assert "ran in another sandbox" in results[4].render()
    assert "restarted" not in results[4].render()
    assert {result.checkpoint for result in results} == {None}


@pytest.mark.slow
def test_going_back_restores_that_state_and_keeps_the_other_branch(worker, chat):
    worker(chat, "rows = [1, 2, 3]")
    worker(chat, "rows.pop(); open('later', 'w').close()")
    result = worker(chat.rewound(1), "import os; rows, os.listdir()")
    assert (result.value, result.state_lost) == ("([1, 2, 3], [])", False)
    assert worker(chat, "rows").value == "[1, 2]"


@pytest.mark.slow
def test_going_back_without_a_store_is_told(make_worker, chat):
    worker = make_worker(store=None)
    worker(chat, "rows = [1, 2, 3]")
    worker(chat, "rows.pop()")
    edited = chat.rewound(1)
    result = worker(edited, "rows")
    assert result.state_lost
    assert "not in the conversation" in result.render()
    assert not worker(edited, "rows").state_lost


@pytest.mark.parametrize("has_store", [True, False])
@pytest.mark.slow
def test_a_summary_keeps_the_state_and_a_new_start_does_not(make_worker, chat, has_store):
    worker = make_worker(inputs={"a.txt": b"a"}, **({} if has_store else {"store": None}))
    worker(chat, "x = 1")
    summarised = worker(chat.rewound(0), "x", older_marks=lambda: chat.marks)
    assert (summarised.value, summarised.state_lost) == ("1", False)
    unknown = worker(chat.rewound(0), "x", older_marks=lambda: None)
    assert (unknown.value, unknown.state_lost) == ("1", False)
    code = "'x' in globals(), open('/inputs/a.txt').read()"
    restarted = worker(chat.rewound(0), code, older_marks=list)
    assert (restarted.value, restarted.state_lost) == ("(False, 'a')", False)


@pytest.mark.slow
def test_labels_stand_in_for_marks(make_worker, make_chat):
    chat = make_chat(marks=None)
    a, b = make_worker(), make_worker()
    a(chat, COUNT, label="one")
    a(chat, COUNT, label="two", labels=["one"])
    assert b(chat, COUNT, label="again", labels=["one", "denied"]).value == "2"


@pytest.mark.parametrize("has_store", [True, False])
@pytest.mark.slow
def test_a_call_that_no_history_can_show_is_not_undone(make_worker, chat, has_store):
    worker = make_worker(**({} if has_store else {"store": None}))
    worker(chat, COUNT)
    worker(chat, COUNT, on_mark=None)
    result = worker(chat, COUNT)
    assert (result.value, result.state_lost) == ("3", False)


@pytest.mark.slow
def test_the_calls_of_one_message_build_on_each_other_and_run_once(make_worker, chat):
    a, b = make_worker(), make_worker()
    a(chat, "import os; seen = []")
    code = "seen.append(os.urandom(8).hex()); seen"
    first = a(chat.rewound(1), code, batch="message", call="first")
    resumed = chat.rewound(1)
    again = b(resumed, code, batch="message", call="first", marks=chat.marks)
    assert again == first
    second = b(resumed, "len(seen)", batch="message", call="second", marks=chat.marks)
    assert second.value == "1"
    assert [mark.order for mark in resumed.marks[1:]] == [0, 1]


@pytest.mark.slow
def test_a_call_that_is_made_again_starts_where_its_first_attempt_did(make_worker, chat, stored):
    first = make_worker()
    first(chat, "x = 1")
    first(chat, "x = 2", on_mark=None)
    attempt = first(chat.rewound(1), "x", batch="message", call="1")
    first.stop()
    (checkpoint,) = (path for path in stored("checkpoints") if path.name == attempt.checkpoint)
    checkpoint.unlink()
    reply = make_worker().reply(chat, "x", batch="message", call="1")
    assert reply.result.value == "2"
    assert "earlier attempt" in reply.text


@pytest.mark.slow
def test_a_call_that_its_pool_ends_names_no_checkpoint(make_worker, chat):
    def stop_at_the_call(event):
        if event["event"] == "call":
            stopping.start()

    worker = make_worker(audit=stop_at_the_call)
    stopping = threading.Thread(target=worker.stop)
    result = worker(chat, "import time; time.sleep(50)")
    stopping.join()
    assert (result.status, result.checkpoint) == ("lost", None)


@pytest.mark.slow
def test_workers_without_a_history_take_turns(make_worker, make_chat):
    chat = make_chat(marks=None)
    values = []

    def count(worker):
        values.extend(int(worker(chat, COUNT).value) for _ in range(2))

    threads = [threading.Thread(target=count, args=[make_worker()]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(values) == [1, 2, 3, 4]


@pytest.mark.slow
def test_the_reply_comes_first_and_another_worker_waits(make_worker, chat, monkeypatch):
    may_write = threading.Event()
    write = Checkpoints._write
    monkeypatch.setattr(Checkpoints, "_write", lambda *a: may_write.wait(120) and write(*a))
    assert make_worker()(chat, "x = 21; x").value == "21"
    results = []
    other = threading.Thread(target=lambda: results.append(make_worker()(chat, "x")))
    other.start()
    other.join(0.5)
    was_waiting = other.is_alive()
    may_write.set()
    other.join()
    assert was_waiting
    assert (results[0].value, results[0].state_lost) == ("21", False)


@pytest.mark.slow
def test_a_guest_that_dies_in_a_call_costs_only_that_call(make_worker, chat, running_guests):
    before = set(running_guests())

    def kill_at_the_call(event):
        if event["event"] == "call" and "x = 3" in event["code"]:
            for guest in set(running_guests()) - before:
                os.kill(guest, signal.SIGKILL)

    worker = make_worker(audit=kill_at_the_call)
    worker(chat, "x = 2")
    lost = worker(chat, "x = 3; import time; time.sleep(50)")
    assert (lost.status, lost.checkpoint) == ("lost", None)
    assert "state before this one" in lost.render()
    result = worker(chat, "x")
    assert (result.value, result.state_lost) == ("2", True)
    assert "x = 3" in result.render()


@pytest.mark.slow
def test_an_expired_or_suspended_sandbox_comes_back_in_silence(make_worker, chat, eventually):
    for pool in (Pool(warm=0, idle_timeout=0.1), Pool(warm=0, suspend_after=0.1)):
        worker = make_worker(pool)
        worker(chat, "x = 21")
        eventually(lambda pool=pool: not pool.stats().live)
        result = worker(chat, "x")
        assert (result.value, result.state_lost, result.notes) == ("21", False, [])


@pytest.mark.slow
def test_moving_does_not_lengthen_a_lifetime(make_worker, chat, options, monkeypatch):
    policy = Policy(memory_mb=options["policy"].memory_mb, max_lifetime=3600)
    first = make_worker(policy=policy)
    first(chat, "x = 1")
    first.stop()
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3601)
    result = make_worker(policy=policy)(chat, "'x' in globals()")
    assert (result.value, result.state_lost) == ("False", True)
    assert "max_lifetime" in result.render()


@pytest.mark.slow
def test_a_changed_tool_finds_the_state_and_a_second_tool_has_its_own(make_worker, chat, options):
    memory_mb = options["policy"].memory_mb
    make_worker()(chat, "x = 1")
    deployed = make_worker(policy=Policy(memory_mb=memory_mb, timeout=30))
    result = deployed(chat, "x")
    assert (result.value, result.state_lost) == ("1", False)
    other = make_worker(name="other", policy=Policy(memory_mb=memory_mb, timeout=20))
    assert other(chat, "'x' in globals()").value == "False"


@pytest.mark.slow
def test_the_application_can_open_a_tools_checkpoint(worker, chat, options, store):
    checkpoint = worker(chat, "x = 21").checkpoint
    options = {name: options[name] for name in ("policy", "image", "backend")}
    with Sandbox(**options, store=store) as sandbox:
        sandbox.restore(checkpoint)
        assert sandbox.run_code("x *= 2; x").value == "42"
        own = sandbox.checkpoint()
        # Its own checkpoint must need nothing of the conversation that it came from.
        store.delete("ann")
        sandbox.restore(own)
        result = sandbox.run_code("x")
    assert (result.value, result.state_lost) == ("42", False)


@pytest.mark.parametrize("has_store", [True, False])
@pytest.mark.slow
def test_an_agent_that_is_handed_off_to_reads_that_its_interpreter_is_new(
    make_worker, chat, make_chat, has_store
):
    worker = make_worker(**({} if has_store else {"store": None}))
    worker(chat, "x = 1")
    second = make_chat(marks=chat.marks, agent="second")
    assert "interpreter is new" in worker.reply(second, "x").text
    assert "interpreter is new" not in worker.reply(second, "1").text


@pytest.mark.slow
def test_a_key_inside_a_scope_without_one_is_not_stored(make_worker, make_chat, store):
    worker = make_worker()
    for _ in range(2):
        with scope(), scope("researcher"):
            assert worker(make_chat(thread=None), COUNT).value == "1"
    assert store.conversations() == []


@pytest.mark.slow
def test_warming_up_after_a_checkpoint_changes_nothing_that_the_code_sees(make_worker, make_chat):
    look = "import sys; _, sorted(globals()), sys._getframe().f_code.co_filename"
    seen = []
    for worker in (make_worker(), make_worker(store=None)):
        chat = make_chat()
        worker(chat, "21")
        seen.append(worker(chat, look).value)
    assert seen[0] == seen[1]
    assert seen[0].startswith("(21, ")
