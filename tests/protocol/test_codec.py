"""Every message survives the wire, and nothing outside a message's types and bounds is decoded."""

import json

import pytest

from agent_sandbox._protocol import messages as m
from agent_sandbox._protocol.codec import (
    MAX_CONTAINERS,
    MAX_NESTING,
    Message,
    ProtocolError,
    decode_message,
    encode_message,
)

ABSTRACT = {Message, m.ToGuest, m.ToHost, m.Request, m.GatewayRequest}
COMMAND = m.Command(args=["ls", "-l"], cwd=None, env={"A": "\udcff"})
NETWORK = m.NetworkSettings(listen=[("127.0.0.1", 80, "localhost")], certificates="pem")
SETTINGS = m.GuestSettings(env={"A": "b"}, network=NETWORK, time=1.5, entropy="00ff")
VOLUME = m.Volume(slot=1, size=4096)
SAMPLES = [
    COMMAND,
    NETWORK,
    SETTINGS,
    VOLUME,
    m.Hello(version=2, channel_id="one"),
    m.Done(),
    m.Failure(errno=2, problem="no such file"),
    m.Ping(),
    m.Preload(modules=["numpy"]),
    m.Preloaded(problem="it died"),
    m.WarmUpInterpreter(),
    m.Configure(settings=SETTINGS, inputs=VOLUME, allow_programs=["ls"], max_processes=None, transcript_bytes=9),
    m.Configured(noexec_is_partial=False),
    m.Reconfigure(settings=SETTINGS),
    m.CheckIdle(),
    m.IdleStatus(is_idle=True),
    m.CheckJobs(),
    m.JobStatus(has_jobs=True),
    m.CheckMemory(),
    m.MemoryStatus(used_mb=50, spare_mb=200),
    m.AwaitBalloon(size_mb=200),
    m.RelieveMemory(),
    m.RunCode(language="python", code="print('\U0001f600')", timeout=0.5),
    m.Exec(command=m.Command(args="true", cwd="/tmp", env={}), timeout=30),
    m.CallText(field="traceback"),
    m.CallDisplay(mime="image/png"),
    m.FileBatch(files=[("a", 0, 0o40755, -1), ("a/\udcff", 3, 0o100644, 2**62)]),
    m.CallEnded(exit_code=0, died=True, output_path="/run/sandbox/output/1.txt"),
    m.Spawn(command=COMMAND, terminal=m.TerminalSize(rows=24, columns=80)),
    m.TerminalSize(rows=24, columns=80),
    m.ProcessExited(exit_code=137),
    m.Kill(stream=3),
    m.ReportOutputsAgain(streams=[1, 3]),
    m.Connect(port=8000),
    m.FileSize(size=0),
    m.ReadFile(path="a"),
    m.WriteFile(path="a", is_delivered=True),
    m.ListFolder(path=".", recursive=False, max_entries=5),
    m.Stat(path="a"),
    m.FileStatus(size=1, mode=0o120777, mtime_ns=0),
    m.Move(path="a", target="b"),
    m.UnpackTree(path="/workspace"),
    m.ProcessId(pid=7),
    m.UnpackWorkspace(outer_rules=[("app/", "*.log")]),
    m.PackChanges(max_entries=1, max_bytes=2),
    m.MarkApplied(),
    m.ListProcesses(),
    m.ProcessList(processes=[(7, True)]),
    m.Attach(pid=7),
    m.Remove(path="a"),
    m.PackFiles(max_bytes=1),
    m.UnpackFiles(),
    m.ListVolumes(),
    m.MountVolume(volume=VOLUME),
    m.VolumesInUse(slots=[0, 2]),
    m.AddInputFile(path="a", executable=False),
    m.AddInputFolder(path="a"),
    m.PublishInputs(unchanged=["data/large.bin"], removed=["old"]),
    m.ToolDefinition(name="add", parameters=["a"], doc="Add."),
    m.Provide(env={"A": "b"}, tools=[m.ToolDefinition(name="add", parameters=[], doc="")]),
    m.ServeTools(),
    m.CallTool(id=0, name="add"),
    m.ToolReturned(id=0, has_failed=False, size=5, stopped_seconds=0.5),
    m.ResolveHost(host="example.com"),
    m.AllowedPorts(ports=[80, 443]),
    m.OpenConnection(host="example.com", port=443),
    m.OpenPackageIndex(),
]  # fmt: skip
each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: type(sample).__name__)


def decode(type_name, **fields):
    return decode_message(json.dumps({"type": type_name, **fields}).encode(), Message)


def test_every_message_class_has_a_sample():
    classes = {value for value in vars(m).values() if isinstance(value, type)}
    message_classes = {value for value in classes if issubclass(value, Message)}
    assert message_classes - ABSTRACT == {type(sample) for sample in SAMPLES}


@each_sample
def test_a_message_survives_a_round_trip(sample):
    assert decode_message(encode_message(sample), type(sample)) == sample


@each_sample
def test_a_message_goes_in_at_most_one_direction(sample):
    refusals = 0
    for direction in (m.ToGuest, m.ToHost):
        if not isinstance(sample, direction):
            with pytest.raises(ProtocolError, match="unexpected type"):
                decode_message(encode_message(sample), direction)
            refusals += 1
    assert refusals >= 1


@each_sample
def test_an_unknown_field_is_refused(sample):
    fields = json.loads(encode_message(sample))
    with pytest.raises(ProtocolError, match="unknown field"):
        decode(fields.pop("type"), **fields, _checkers={})


def test_a_request_knows_the_type_of_its_reply():
    assert m.Ping().reply_type is m.Done
    assert m.Exec(command=COMMAND, timeout=1).reply_type is m.CallEnded


def test_fields_that_have_their_default_are_not_sent():
    ended = m.CallEnded(exit_code=0, timed_out=False, output_path=None)
    assert encode_message(ended) == b'{"type":"CallEnded","exit_code":0}'
    assert decode("CallEnded", exit_code=0) == ended


def test_two_messages_cannot_share_a_name():
    with pytest.raises(TypeError, match="Two messages"):
        type("Done", (Message,), {})


@pytest.mark.parametrize("type_name", ["Unknown", "", None, 1, ["Done"], {"Done": 1}])
def test_an_unknown_type_is_refused(type_name):
    with pytest.raises(ProtocolError, match="unexpected type"):
        decode(type_name)


def test_a_missing_field_is_refused():
    with pytest.raises(ProtocolError, match="without a proper 'problem'"):
        decode("Failure", errno=2)


@pytest.mark.parametrize(
    ("type_name", "field", "value"),
    [
        ("FileSize", "size", "1"),
        ("FileSize", "size", 1.0),
        ("FileSize", "size", True),
        ("FileSize", "size", None),
        ("CallEnded", "died", 1),
        ("CallEnded", "exit_code", float("nan")),
        ("CallEnded", "output_path", ["/run/sandbox/output/1.txt"]),
        ("CallText", "field", "status"),
        ("CallText", "field", ["value"]),
        ("CallDisplay", "mime", {}),
        ("FileBatch", "files", "abc"),
        ("FileBatch", "files", {"a": 1}),
        ("FileBatch", "files", ["abc"]),
        ("FileBatch", "files", [["a", 1]]),
        ("FileBatch", "files", [["a", 1, 0, 0, 0]]),
        ("FileBatch", "files", [["a", 1, False, 0]]),
        ("Reconfigure", "settings", []),
    ],
)
def test_a_value_of_the_wrong_type_is_refused(type_name, field, value):
    with pytest.raises(ProtocolError, match=f"without a proper '{field}'"):
        decode(type_name, **{field: value})


def test_a_nested_message_is_checked_too():
    with pytest.raises(ProtocolError, match="without a proper 'env'"):
        decode("Spawn", command={"type": "Command", "args": "true", "cwd": None, "env": {"A": 1}})
    with pytest.raises(ProtocolError, match="unexpected type"):
        decode("Spawn", command={"type": "Done"})


LONGEST_PATH = "a/" * 2047 + "bc"
BOUNDS = {
    "channel id": (lambda v: decode("Hello", version=2, channel_id=v), ["x" * 64], ["x" * 65]),
    "error number": (lambda v: decode("Failure", errno=v, problem=""), [0, 255], [-1, 256]),
    "exit code": (lambda v: decode("CallEnded", exit_code=v), [0, 255, None], [-1, 256]),
    "exit code that no process": (lambda v: decode("ProcessExited", exit_code=v), [0, 255], [-1, 256]),
    "port": (lambda v: decode("OpenConnection", host="a", port=v), [1, 65535], [0, 65536]),
    "size": (lambda v: decode("FileSize", size=v), [0, 2**63 - 1], [-1, 2**63]),
    "size that no file": (lambda v: decode("FileBatch", files=[["a", v, 0, 0]]), [0, 2**63 - 1], [-1, 2**63]),
    "file name": (
        lambda v: decode("FileBatch", files=[[v, 0, 0, 0]]),
        ["a" * 255, LONGEST_PATH, "..a", "\udcff"],
        ["a" * 256, LONGEST_PATH + "d", "", ".", "a/..", "/a", "a/", "a\0", "\ud800"],
    ),
    "wrong place": (
        lambda v: decode("CallEnded", output_path=v),
        ["/run/sandbox/output/999999999999.txt", None],
        ["/etc/passwd", "/run/sandbox/output/1.txt\n", "/run/sandbox/output/9999999999999.txt"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("violation", BOUNDS)
def test_a_bound_holds_exactly(violation):
    decode_with, inside, outside = BOUNDS[violation]
    for value in inside:
        assert isinstance(decode_with(value), Message)
    for value in outside:
        with pytest.raises(ProtocolError, match=violation):
            decode_with(value)


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b"", "not JSON"),
        (b"\xff", "not JSON"),
        (b'{"a":' + b"9" * 9000 + b"}", "not JSON"),
        (b"[]", "not a JSON object"),
        (b"[" * MAX_NESTING + b"]" * MAX_NESTING, "not a JSON object"),
        (b"[" * (MAX_NESTING + 1) + b"]" * (MAX_NESTING + 1), "nested too deeply"),
        (b"[" * 200_000, "nested too deeply"),
        (json.dumps([[]] * (MAX_CONTAINERS - 1)).encode(), "not a JSON object"),
        (json.dumps([[]] * MAX_CONTAINERS).encode(), "too many lists"),
    ],
    ids=lambda value: value if isinstance(value, str) else str(len(value)),
)
def test_a_message_must_be_a_modest_json_object(payload, reason):
    with pytest.raises(ProtocolError, match=reason):
        decode_message(payload, Message)
