import pytest

from agent_sandbox._provision.tools import ToolFailed, run_tool


def test_a_failure_carries_the_programs_stderr_and_exit_code():
    with pytest.raises(ToolFailed, match="sh failed: reason") as raised:
        run_tool("/bin/sh", "-c", "echo output; echo reason >&2; exit 3")
    assert (raised.value.stderr, raised.value.exit_code) == ("reason\n", 3)


def test_a_program_that_cannot_start_has_no_exit_code(tmp_path):
    with pytest.raises(ToolFailed, match="cannot be run") as raised:
        run_tool(tmp_path / "missing")
    assert (raised.value.stderr, raised.value.exit_code) == ("", None)
