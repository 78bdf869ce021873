"""The SDK's own sandbox slots: ShellTool's executor, and a client for SandboxAgent."""

import io
import json
from pathlib import Path

import pytest
from agents import RunConfig, Runner, ShellTool
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.sandbox.errors import ExecTimeoutError, WorkspaceReadNotFoundError

from agent_sandbox import InvalidArgumentError
from agent_sandbox.integrations.openai_agents import SandboxClient, sandbox_tool, shell_executor


def shell(*commands, **action):
    call = {"type": "shell_call", "id": "item", "status": "completed"}
    return [[None, call | {"action": {"commands": commands, **action}}]]


async def test_the_shell_shares_its_agents_sandbox_and_not_a_sub_agents(
    options, make_agent, plans, nothing_left
):
    agent = make_agent(sandbox_tool(**options), ShellTool(shell_executor(**options)))
    child = [["delegate", {"input": plans.of(shell("ls"))}]]
    plan = plans.of(
        plans.mark("mine"), shell("ls", "exit 3"), child, shell("sleep 99", timeout_ms=99)
    )
    _, (listing, failed), child, (slow,) = json.loads((await Runner.run(agent, plan)).final_output)
    assert "mine" in listing["stdout"] and "mine" not in child
    assert failed["outcome"] == {"type": "exit", "exit_code": 3}
    assert slow["outcome"]["type"] == "timeout"
    nothing_left()


@pytest.mark.parametrize("needs_approval", [True, False])
async def test_the_gates_ask_is_met_only_by_the_shells_own_approval(
    needs_approval, options, make_agent, gate, plans
):
    agent = make_agent(
        ShellTool(shell_executor(**options, gate=gate), needs_approval=needs_approval)
    )
    result = await Runner.run(agent, plans.of(shell("echo $((6 * 7))  # risky")))
    if needs_approval:
        state = result.to_state()
        state.approve(result.interruptions[0])
        result = await Runner.run(agent, state)
    assert ("42" if needs_approval else "nobody to ask") in result.final_output


async def test_a_sandbox_agent_works_on_its_manifest(options, model, plans, tmp_path, nothing_left):
    manifest = Manifest(entries={"data/note.txt": File(content=b"from the manifest")})
    agent = SandboxAgent(name="a", model=model, default_manifest=manifest, capabilities=[Shell()])
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    config = RunConfig(sandbox=SandboxRunConfig(client=SandboxClient(**options), snapshot=snapshot))
    plan = plans.of([["exec_command", {"cmd": "cat data/note.txt"}]])
    assert "from the manifest" in (await Runner.run(agent, plan, run_config=config)).final_output
    nothing_left()


@pytest.mark.slow
async def test_a_resumed_session_has_its_files_and_another_session_does_not(
    options, tmp_path, nothing_left
):
    client = SandboxClient(**options)
    content = bytes(range(256))
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
        await first.write(Path("a/b.bin"), io.BytesIO(content))
        async with await client.create() as other:
            with pytest.raises(WorkspaceReadNotFoundError):
                await other.read(Path("a/b.bin"))
            with pytest.raises(ExecTimeoutError):
                await other.exec("sleep 99", timeout=0.1)
    state = client.deserialize_session_state(client.serialize_session_state(first.state))
    async with await client.resume(state) as resumed:
        assert (await resumed.read(Path("a/b.bin"))).read() == content
    nothing_left()


async def test_a_manifest_that_a_guest_cannot_meet_is_refused(options):
    with pytest.raises(InvalidArgumentError, match="/workspace"):
        await SandboxClient(**options).create(manifest=Manifest(root="/srv"))
