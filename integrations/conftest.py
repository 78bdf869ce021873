"""What the frameworks' contract tests share.

A scripted model here has no state: it reads a plan from the user's message, makes the plan's next
calls, and at the end answers with all that its tools returned. So one agent object can serve many
users at once, and every run uses the same tool-call ids.
"""

import json
import threading
import uuid
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agent_sandbox import Allow, Ask, Deny, Pool


class Plans:
    """A plan is a list of turns, and a turn is code, or a list of calls to make side by side."""

    LOOK = "import os; (globals().get('x'), sorted(os.listdir('.')))"
    NOTHING = "(None, [])"
    COUNT = "x = globals().get('x', 0) + 1; x  # risky"

    @staticmethod
    def of(*turns):
        return json.dumps(turns)

    @staticmethod
    def code(code):
        return ["run_code", {"code": code}]

    @staticmethod
    def mark(name):
        return f"x = {name!r}; open(x, 'w').close()"

    @staticmethod
    def marked(name):
        return repr((name, [name]))

    def visit(self, name):
        """Look, leave a mark, and look again."""
        return self.of(self.LOOK, self.mark(name), self.LOOK)

    def saw_only_itself(self, answer, name):
        before, _, after = json.loads(answer)
        return (before, after) == (self.NOTHING, self.marked(name))

    def family(self, tool="delegate", argument="input"):
        children = [[tool, {argument: self.visit(name)}] for name in ("a", "b")]
        return self.of(self.mark("parent"), children, self.LOOK)

    def check_family(self, answer):
        _, first, second, parent = json.loads(answer)
        first, second = sorted([first, second])
        assert self.saw_only_itself(first, "a"), first
        assert self.saw_only_itself(second, "b"), second
        assert parent == self.marked("parent")

    def audited_family(self):
        """Two parallel sub-agents, each with one of its own that runs code before it does."""

        def delegate(*turns):
            return ["delegate", {"input": self.of(*turns)}]

        return self.of([delegate([delegate(f"'{n}{n}'")], f"'{n}'") for n in "ab"], "'top'")

    def check_audit(self, events, traces):
        calls = {event["code"].strip("'"): event for event in events if event["event"] == "call"}
        runs = {name: event["runs"] for name, event in calls.items()}
        assert [len(calls[name]["scope"]) for name in ("top", "a", "aa")] == [1, 2, 3]
        for child, parent in (("a", "top"), ("b", "top"), ("aa", "a"), ("bb", "b")):
            assert runs[child][:-1] == runs[parent]
        assert len({ids[-1] for ids in runs.values()}) == 5
        assert [parent for name, parent in traces.family() if name == "call"] == ["app"] * 5

    def next_move(self, plan, outputs):
        """The calls to make, as (id, name, arguments); or the final answer."""
        made = 0
        for turn in json.loads(plan):
            calls = [self.code(turn)] if isinstance(turn, str) else turn
            if made == len(outputs):
                return [(f"call-{made + n}", *call) for n, call in enumerate(calls)]
            made += len(calls)
        return json.dumps(outputs)


@pytest.fixture(scope="session")
def plans():
    return Plans()


@pytest.fixture
def nothing_left(pool, eventually, running_guests):
    """Checks that only the pool's warm guests run, besides those from before the test."""
    before = set(running_guests())

    def check():
        assert pool.stats().live == 0
        eventually(lambda: len(set(running_guests()) - before) == pool.stats().warm)

    return check


@pytest.fixture
def store(tmp_path):
    return tmp_path / "sandboxes"


@pytest.fixture
def worker(options, store):
    """Makes a tool's arguments with a new pool and the one store, as another worker has them."""
    with ExitStack() as pools:

        def make(**changes):
            pool = pools.enter_context(Pool(warm=0))
            return options | {"pool": pool, "store": store} | changes

        yield make


@pytest.fixture
def gate():
    def gate(request):
        gate.seen.append(request)
        if "forbidden" in (request.code or request.path):
            return Deny("not that")
        return Ask("it is risky") if "risky" in (request.code or "") else Allow()

    gate.seen = []
    return gate


@pytest.fixture(
    params=[{"command": "ls"}, {"code": ["1"]}, {"code": 1}, {"code": None}, {}], ids=str
)
def misshapen(request):
    return request.param


@pytest.fixture(scope="session")
def plotting():
    """Code that displays a PNG of one pixel, without needing matplotlib."""
    return """
import struct, zlib
def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
class Picture:
    def _repr_png_(self):
        return b"\\x89PNG\\r\\n\\x1a\\n" + b"".join([
            chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0)),
            chunk(b"IDAT", zlib.compress(bytes(2))), chunk(b"IEND", b"")])
display(Picture())
"""


_ARGUMENTS = {
    "run_code": None,
    "execute": {"command": "expr 6 \\* 7"},
    "exec_command": {"cmd": "expr 6 \\* 7"},
}


class _OpenAI(BaseHTTPRequestHandler):
    """Answers a user by calling a sandbox's tool, and that tool's output with "done"."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        offered = {tool.get("function", tool).get("name") for tool in body["tools"]}
        name = next(name for name in _ARGUMENTS if name in offered)
        arguments = _ARGUMENTS[name] or {"code": self.server.code}
        call = {"name": name, "arguments": json.dumps(arguments)}
        last = (body.get("messages") or body["input"])[-1]
        first = isinstance(last, str) or last.get("role") == "user"
        answer = self._chat if "messages" in body else self._response
        reply = {"id": uuid.uuid4().hex, "model": body["model"], **answer(call, first)}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def _chat(self, call, first):
        calls = [{"id": uuid.uuid4().hex, "type": "function", "function": call}]
        message = {"content": None, "tool_calls": calls} if first else {"content": "done"}
        ending = "tool_calls" if first else "stop"
        choice = {"index": 0, "finish_reason": ending, "message": {"role": "assistant", **message}}
        return {"object": "chat.completion", "created": 0, "choices": [choice]}

    def _response(self, call, first):
        text = {"type": "output_text", "text": "done", "annotations": []}
        item = {"type": "message", "role": "assistant", "content": [text]}
        if first:
            item = {"type": "function_call", "call_id": uuid.uuid4().hex, **call}
        usage = {
            **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 1),
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        output = [{"id": uuid.uuid4().hex, "status": "completed", **item}]
        return {"object": "response", "created_at": 0, "output": output, "usage": usage}

    def log_message(self, *_):
        pass


class _OpenAIServer(ThreadingHTTPServer):
    def __init__(self, code):
        super().__init__(("127.0.0.1", 0), _OpenAI)
        self.code = code
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def check_plot_was_sent(self):
        (sent,) = [i for i in self.requests[1]["input"] if i.get("type") == "function_call_output"]
        text, image = sent["output"]
        assert text["type"] == "input_text" and "1 image" in text["text"]
        assert image["type"] == "input_image"
        assert image["image_url"].startswith("data:image/png;base64,iVBORw0KGgo")

    def check_only_text_was_sent(self):
        (sent,) = [m["content"] for m in self.requests[1]["messages"] if m["role"] == "tool"]
        assert isinstance(sent, str) or all(part["type"] == "text" for part in sent)
        assert "1 image" in str(sent)


@pytest.fixture
def openai_server(plotting, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with _OpenAIServer(plotting) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def probe_again(monkeypatch, caplog):
    """Has a probe look at its framework anew. Returns a function that lists the warnings."""
    probes = []

    def warnings():
        return [message for message in caplog.messages if "changed private names" in message]

    def reset(probe):
        probes.append(probe)
        vars(probe).pop("_changed_names", None)
        return warnings

    monkeypatch.setattr("agent_sandbox._warnings._warned", set())
    yield reset
    for probe in probes:
        vars(probe).pop("_changed_names", None)


@pytest.fixture
def coding_plan(plans):
    """Calls in one message that depend on each other, a sub-agent's look, and what they answer."""
    message = [
        ["write_file", {"path": "a.py", "content": "x = 1\n"}],
        ["edit_file", {"path": "a.py", "old_text": "1", "new_text": "2", "replace_all": None}],
        ["read_file", {"path": "a.py"}],
        ["run_command", {"command": "cat a.py", "background": True}],
        ["job_output", {"job": 1, "wait": 40}],
        ["search", {"pattern": "2"}],
        ["edit_file", {"path": "a.py"}],
    ]
    child = [["delegate", {"input": plans.of(plans.LOOK)}]]

    def check(answer):
        _, _, read, _, job, found, invalid, looked, imported = json.loads(answer)
        assert (read, found, imported) == ("1\tx = 2", "a.py:1:x = 2", "2")
        assert job.startswith("x = 2\n[Job 1 has ended") and "`old_text`" in invalid
        assert json.loads(looked) == [plans.NOTHING]

    return plans.of(message, child, "import a; a.x"), check


@pytest.fixture
def two_writes(plans):
    """A plan with two writes to one file, and a gate that asks about each."""
    calls = [["write_file", {"path": "a", "content": text}] for text in ("one", "two")]
    plan = plans.of(calls[:1], calls[1:], [["read_file", {"path": "a"}]])
    return plan, lambda request: Ask("it writes")
