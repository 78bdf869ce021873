"""The chat service under real gunicorn, with two workers and several restarts."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import httpx
import pytest

from agent_sandbox import Store

JSON_LINES = "application/x-ndjson"
COUNT = "n = globals().get('n', 0) + 1; n"
LOOK = "import os; globals().get('n'), os.listdir('/inputs')"
UPLOADED = "\n[New in /inputs: rows.csv.]"


class Service:
    """Keeps a connection to each worker, and sends each request to the other one than the last."""

    def __init__(self, connect, tokens, curl):
        self._connect = connect
        self.clients = connect([])
        self.tokens = tokens
        self.curl = curl
        self.restarts_each_turn = False

    def _current(self):
        """On a slow host the server closes an idle connection, and a new one may go to either."""
        worker, client = self.clients[0]
        if client.get("/health").json() != {"worker": worker}:
            self.clients = sorted(self._connect([]), key=lambda each: each[0] != worker)
        return self.clients[0]

    def stream(self, message):
        headers = {"Authorization": f"Bearer {self.tokens['bob']}", "Accept": JSON_LINES}
        _, client = self._current()
        return client.stream("POST", "/chat", headers=headers, json={"message": message})

    def request(self, method, path, user="ann", **arguments):
        self.clients.reverse()
        worker, client = self._current()
        headers = {"Authorization": f"Bearer {self.tokens.get(user, user)}"}
        response = client.request(method, path, headers=headers, **arguments)
        assert not response.is_server_error
        assert client.get("/health").json() == {"worker": worker}
        return response

    def json(self, *route, **arguments):
        if self.restarts_each_turn:
            self.clients = self._connect(self.clients)
        return self.request(*route, **arguments).raise_for_status().json()

    def say(self, message, user="ann"):
        return self.json("POST", "/chat", user, json={"message": message})

    def edit(self, earlier, message):
        return self.json("PUT", f"/chat/{earlier['id']}", json={"message": message})

    def decide(self, paused, decision):
        (approval,) = paused["approvals"]
        return self.json("POST", f"/approvals/{approval}", json=decision)


@pytest.fixture
def serve(backend, tmp_path, eventually):
    command = [sys.executable, Path(__file__).with_name("chat_service.py"), "--port", "0"]
    env = os.environ | {"AGENT_SANDBOX_BACKEND": backend}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}

    def connect_to_both(gunicorn, url, stack, old_workers):
        """Any old workers are replaced first."""
        if old_workers:
            gunicorn.send_signal(signal.SIGHUP)
            eventually(
                lambda: not any(Path(f"/proc/{pid}").exists() for pid, _ in old_workers),
                seconds=300,
            )
        clients = {}

        def has_both():
            client = httpx.Client(base_url=url, timeout=300, trust_env=False, limits=limits)
            stack.enter_context(client)
            clients.setdefault(client.get("/health").json()["worker"], client)
            return len(clients) == 2

        limits = httpx.Limits(keepalive_expiry=None)
        eventually(has_both, seconds=300)
        return list(clients.items())

    @contextmanager
    def serve():
        log = []
        with subprocess.Popen(command, cwd=tmp_path, env=env, **pipes) as gunicorn:
            reader = threading.Thread(target=log.extend, args=[gunicorn.stdout])
            try:
                while "".join(log).count("startup complete") < 2:
                    log.append(gunicorn.stdout.readline())
                    assert log[-1], "".join(log)
                reader.start()
                address = re.search(r"Listening at: http://(\S+)", "".join(log))[1]
                curl = next(line for line in log if line.startswith("As bob: "))
                curl = curl.removeprefix("As bob: ").replace("127.0.0.1:0", address)
                users = json.loads((tmp_path / "chat-data/tokens.json").read_text())
                with ExitStack() as stack:
                    connect = partial(connect_to_both, gunicorn, f"http://{address}", stack)
                    yield Service(connect, {name: token for token, name in users.items()}, curl)
            finally:
                gunicorn.terminate()
                if reader.is_alive():
                    reader.join()
                print("".join(log))
        assert gunicorn.returncode == 0 and "Traceback" not in "".join(log)

    return serve


@pytest.mark.slow
def test_a_conversation_goes_on_across_workers_and_a_restart(serve, tmp_path, eventually):
    report = "n += 1; open('/outputs/report.txt', 'w').write(f'{n} {rows}') and n"
    with serve() as service:
        counted = [service.say(COUNT) for _ in range(4)]
        assert [reply["answer"] for reply in counted] == ["1", "2", "3", "4"]
        service.restarts_each_turn = True
        assert service.request("PUT", "/uploads/rows.csv", content=b"a,b").status_code == 204
        read = service.say("rows = open('/inputs/rows.csv').read(); rows")
        assert read["answer"] == "'a,b'" + UPLOADED
        assert service.decide(service.say(report), {"type": "approve"})["answer"].startswith("5")
        paused = service.say(report)
        assert [call["code"] for call in paused["approvals"].values()] == [report]
        assert service.request("GET", "/downloads/report.txt").text == "5 a,b"

    with serve() as service:
        (approval,) = paused["approvals"]
        for user, status in [("bob", 404), ("a wrong token", 401)]:
            for route in [("POST", f"/approvals/{approval}"), ("PUT", f"/chat/{paused['id']}")]:
                assert service.request(*route, user, json={"message": "1"}).status_code == status
            assert service.request("GET", "/downloads/report.txt", user).status_code == status
        assert service.say(LOOK, "bob")["answer"] == "(None, [])"

        assert service.decide(paused, {"type": "approve"})["answer"].startswith("6")
        assert service.request("POST", f"/approvals/{approval}", json={}).status_code == 404
        download = service.request("GET", "/downloads/report.txt")
        assert download.text == "6 a,b" and "attachment" in download.headers["content-disposition"]
        edit = {"type": "edit", "args": {"code": "n += 10; n"}}
        assert service.decide(service.say(report), edit)["answer"].startswith("16")

        earlier = service.edit(counted[2], "n, 'rows' in globals()")
        assert earlier["answer"] == "(2, False)" + UPLOADED
        assert service.say(COUNT)["answer"] == "3"
        assert service.edit(counted[0], LOOK)["answer"] == "(None, ['rows.csv'])" + UPLOADED

        assert service.request("PUT", "/uploads/..%2Fchat.db", content=b"").status_code == 404
        assert service.request("PUT", "/uploads/.hidden", content=b"").status_code == 422
        assert service.say(COUNT)["answer"] == "1"
        assert service.request("DELETE", "/chat").status_code == 204
        # The other worker may first finish the checkpoint that it is writing, and then remove it.
        store = Store(tmp_path / "chat-data/sandboxes")
        eventually(lambda: [each.key for each in store.conversations()] == ["bob"], seconds=300)
        for _ in service.clients[:]:
            assert service.say(LOOK)["answer"].startswith("(None, [])")

        env = os.environ | {"no_proxy": "127.0.0.1"}
        printed = subprocess.check_output(service.curl, shell=True, env=env)
        assert json.loads(printed)["answer"] == "42"

        with service.stream("print('working'); 7") as response:
            *outputs, reply = map(json.loads, response.iter_lines())
        assert "".join(line["output"] for line in outputs) == "working\n"
        assert reply["answer"].endswith("7") and reply["id"]
        with service.stream("import time; print('begun', flush=True); time.sleep(600)") as response:
            assert json.loads(next(response.iter_lines()))["output"].startswith("begun")
            # The turn is not over, so the code has not ended.
            assert service.request("POST", "/chat", "bob", json={"message": "1"}).status_code == 409
