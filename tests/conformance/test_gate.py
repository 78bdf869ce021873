import threading

import pytest

from agent_sandbox import Allow, Ask, Deny


def test_the_gate_sees_each_operation_on_the_callers_thread(make_sandbox):
    seen = []

    def gate(request):
        assert threading.current_thread() is threading.main_thread()
        seen.append((request.kind, request.code, request.language, request.path, request.stdin))
        return Allow()

    sandbox = make_sandbox(gate=gate)
    assert sandbox.run_code("```sh\necho a\n```").stdout == "a\n"
    sandbox.exec(["cat", "a b"], stdin="in")
    sandbox.spawn("true")
    sandbox.files.write("x/../a", "")
    sandbox.files.remove("a")
    assert seen == [
        ("code", "echo a\n", "bash", None, None),
        ("exec", "cat 'a b'", "bash", None, "in"),
        ("spawn", "true", "bash", None, None),
        ("write", None, None, "/workspace/a", None),
        ("remove", None, None, "/workspace/a", None),
    ]


async def denies_later(request):
    return Deny("not today")


@pytest.mark.parametrize(
    ("gate", "reason"),
    [
        (denies_later, "not today"),
        (lambda request: Ask("sure?"), "nobody to ask: sure?"),
        (lambda request: 1 / 0, "raised ZeroDivisionError"),
        (lambda request: True, "returned bool"),
    ],
)
async def test_what_is_not_allowed_does_not_happen(make_sandbox, gate, reason):
    sandbox = make_sandbox(gate=gate)
    for result in (sandbox.run_code("open('a', 'w')"), await sandbox.aexec("touch a")):
        assert result.status == "denied"
        assert reason in result.render()
    with pytest.raises(PermissionError):
        sandbox.files.write("a", "")
    with pytest.raises(PermissionError):
        sandbox.spawn("touch a")
    assert sandbox.files.list() == []
