"""deepagents: the backend, its `task` tool, and LangChain's own suite for sandboxes."""

import json

import pytest
from deepagents import create_deep_agent
from langchain_tests import integration_tests
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from agent_sandbox import Allow, Ask, Image, Policy, Pool, current_sandbox, scope
from agent_sandbox.integrations.deepagents import SandboxBackend
from agent_sandbox.integrations.langchain import sandbox_tool

_GLOB = "deepagents' BaseSandbox.glob returns absolute paths, and the suite expects relative ones"
DISAGREEMENTS = {
    "test_glob": _GLOB,
    "test_glob_basic_pattern": _GLOB,
    "test_glob_with_directories": "deepagents' BaseSandbox.glob lists no folders",
    "test_glob_hidden_files_explicitly": _GLOB,
    "test_glob_with_character_class": _GLOB,
    "test_glob_with_question_mark": _GLOB,
    "test_write_existing_file_fails": "deepagents' BaseSandbox.write replaces an existing file",
}


@pytest.mark.slow
class TestStandard(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Pool(warm=0) as pool:
            policy = Policy(memory_mb=256)
            yield SandboxBackend(policy, image=Image.minimal(), backend="gvisor", pool=pool)

    @pytest.fixture(autouse=True)
    def _expect_disagreements(self, request):
        if reason := DISAGREEMENTS.get(request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


def task(plan):
    return ["task", {"description": plan, "subagent_type": "general-purpose"}]


def shell(command, **more):
    return [["execute", {"command": command, **more}]]


def test_each_task_has_its_own_sandbox_from_the_tool(options, model, invoke, plans, nothing_left):
    agent = create_deep_agent(model, [sandbox_tool(**options)])
    plan = plans.of(plans.mark("parent"), [task(plans.visit(name)) for name in "ab"], plans.LOOK)
    plans.check_family(invoke(agent, plan))
    nothing_left()


def test_each_task_has_its_own_sandbox_from_the_backend(
    options, model, invoke, plans, nothing_left
):
    def visit(name):
        write = [["write_file", {"file_path": f"/workspace/{name}.txt", "content": "-"}]]
        return write, [["glob", {"pattern": "*.txt", "path": "/workspace"}]], shell("ls")

    agent = create_deep_agent(model, backend=SandboxBackend(**options))
    children = [task(plans.of(*visit(name))) for name in "ab"]
    write, *look = visit("parent")
    _, first, second, *parent = json.loads(invoke(agent, plans.of(write, children, *look)))
    seen = {"a": json.loads(first)[1:], "b": json.loads(second)[1:], "parent": parent}
    for owner, outputs in seen.items():
        for output in outputs:
            assert [name for name in seen if f"{name}.txt" in output] == [owner]
    nothing_left()


def test_a_large_result_is_put_aside_where_the_agent_can_read_it(options, model, invoke, plans):
    agent = create_deep_agent(model, backend=SandboxBackend(**options))
    read = [["read_file", {"file_path": "/large_tool_results/1-call-0", "offset": 50_000}]]
    plan = plans.of(shell("seq 60000"), read)
    pointer, part = json.loads(invoke(agent, plan))
    assert "/large_tool_results/" in pointer and "50001" in part


def test_a_model_cannot_lengthen_the_policys_timeout(options):
    with SandboxBackend(**options | {"policy": Policy(memory_mb=256, timeout=0.3)}) as backend:
        response = backend.execute("sleep 600", timeout=900)
        assert "the policy allows a command 0.3 s" in response.output
    assert response.exit_code != 0 and "0.3 s" in response.output


def test_the_gate_sees_commands_and_writes(options, gate, nothing_left):
    with SandboxBackend(**options, gate=gate) as backend:
        assert "not that" in backend.execute("echo forbidden").output
        assert backend.upload_files([("/tmp/forbidden", b"")])[0].error == "permission_denied"
        assert backend.execute("ls /tmp/forbidden*".replace("bid", "b?d")).exit_code == 2
    nothing_left()


def test_the_application_shares_files_with_an_agent_only_on_purpose(options, model, plans):
    def listing(backend):
        backend.upload_files([("/workspace/given.txt", b"")])
        state = create_deep_agent(model, backend=backend).invoke({"messages": [plan]})
        return state["messages"][-1].text

    plan = plans.of(shell("ls"))
    assert "given.txt" not in listing(SandboxBackend(**options))
    with scope():
        assert "given.txt" in listing(SandboxBackend(**options, per="scope"))


def test_the_deepagents_backend_records_commands_files_and_denials(options, gate):
    events = []
    with SandboxBackend(**options, gate=gate, audit=events.append) as backend:
        backend.upload_files([("/tmp/a", b"1"), ("/tmp/forbidden", b"2")])
        backend.download_files(["/tmp/a"])
        backend.execute("true")
    deeds = [(e["event"], e["kind"]) for e in events if "kind" in e and e["event"] != "gate"]
    assert deeds == [
        ("transfer", "write"),
        ("denial", "write"),
        ("transfer", "read"),
        ("call", "exec"),
    ]


def test_the_calls_of_one_message_run_in_order(
    options, model, reversing, endless_patience, invoke, plans
):
    calls = [
        ["write_file", {"file_path": "/workspace/a.txt", "content": "one"}],
        ["execute", {"command": "cp a.txt b.txt"}],
        ["edit_file", {"file_path": "/workspace/b.txt", "old_string": "one", "new_string": "two"}],
        ["execute", {"command": "cp b.txt c.txt; cat c.txt"}],
        ["ls", {"path": "/workspace"}],
    ]
    agent = create_deep_agent(model, backend=SandboxBackend(**options), middleware=[reversing])
    *_, copied, found = json.loads(invoke(agent, plans.of(calls)))
    assert copied.startswith("two") and "c.txt" in found


def test_ask_is_one_question_for_each_operation_and_nothing_runs_twice(
    options, model, invoke, plans
):
    def review(request):
        is_free = request.kind == "exec" and request.code.startswith(("echo free", "cat "))
        return Allow() if is_free else Ask("it is reviewed")

    def two_commands() -> str:
        """Run two commands."""
        backend.execute("echo free >> log")
        return backend.execute("echo asked >> log").output

    backend = SandboxBackend(**options, gate=review)
    agent = create_deep_agent(model, [two_commands], backend=backend, checkpointer=InMemorySaver())
    # deepagents sends so large an edit through files that have new names in each attempt.
    edit = {"file_path": "/workspace/log", "old_string": "one", "new_string": "two" + " " * 60_000}
    plan = plans.of(
        [["write_file", {"file_path": "/workspace/log", "content": "one\n"}]],
        [["edit_file", edit]],
        [["two_commands", {}]],
        shell("echo refused >> log"),
        shell("cat log | tr -d ' '"),
    )
    shown = []
    outcome = invoke(agent, plan, "t")
    while not isinstance(outcome, str) and len(shown) < 9:
        (asked,) = [pause.value for pause in outcome]
        shown.append((asked["name"], next(iter(asked["args"].values()))))
        outcome = invoke(agent, Command(resume="no" if "refused" in shown[-1][1] else "yes"), "t")
    assert shown == [
        ("write_file", "/workspace/log"),
        ("edit_file", "/workspace/log"),
        ("execute", "echo asked >> log"),
        ("execute", "echo refused >> log"),
    ]
    *_, refused, log = json.loads(outcome)
    assert "did not approve" in refused and log.startswith("two\nfree\nasked\n\n")


def test_a_command_streams_and_pauses_at_a_host_tool(options, model, plans):
    def pay(cents: int) -> int:
        paid.append(cents)
        return sum(paid)

    def review(request):
        return Ask() if request.arguments == {"cents": 100} else Allow()

    paid = []
    backend = SandboxBackend(**options, tools=[pay], gate=review)
    agent = create_deep_agent(model, backend=backend, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    command = "python -c 'from host_tools import pay; pay(1); print(pay(100))'"
    plan = plans.of(shell(command), [["ls", {"path": "/"}]])
    (pause,) = agent.invoke({"messages": [plan]}, config)["__interrupt__"]
    assert (pause.value["name"], paid) == ("pay", [1])
    events = agent.stream(Command(resume=True), config, stream_mode="custom")
    assert "".join(event["text"] for event in events) == "101\n"


def test_each_task_inherits_what_another_tool_gave_its_parent(options, model, invoke, plans):
    def give() -> str:
        """Give the agent a file."""
        current_sandbox(backend).files.write("given", "given\n")
        return "done"

    backend = SandboxBackend(**options, inherit=True)
    agent = create_deep_agent(model, [give], backend=backend)
    children = [task(plans.of(shell(f"echo {name} >> given; cat given"))) for name in "ab"]
    plan = plans.of([["give", {}]], children, shell("cat given"))
    _, first, second, parent = json.loads(invoke(agent, plan))
    assert json.loads(first)[0].startswith("given\na\n\n")
    assert json.loads(second)[0].startswith("given\nb\n\n")
    assert parent.startswith("given\n\n")


@pytest.mark.slow
def test_a_deep_agents_files_follow_its_conversation(workers, model, invoke, plans):
    def turn(*calls, **at):
        backend = SandboxBackend(**workers.options())
        agent = create_deep_agent(model, backend=backend, checkpointer=workers.saver)
        answer = invoke(agent, plans.of(*([call] for call in calls)), "t", **at)
        saved = agent.get_state({"configurable": {"thread_id": "t"}}).config["configurable"]
        return json.loads(answer), saved["checkpoint_id"]

    cat = ["execute", {"command": "cat a.txt"}]
    _, empty = turn()
    _, written = turn(["write_file", {"file_path": "/workspace/a.txt", "content": "one"}])
    turn(["execute", {"command": "echo two > a.txt; seq 60000"}])
    # The middleware put that long output aside after the tool had ended.
    search = "grep -hx -e two -e 60000 a.txt /tmp/deepagents/large_tool_results/*"
    aside = ["execute", {"command": search}]
    assert turn(aside)[0][0].startswith("two\n60000")
    assert turn(cat, checkpoint_id=written)[0][0].startswith("one\n")
    assert "No such file" in turn(cat, checkpoint_id=empty)[0][0]
