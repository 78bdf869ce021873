import hashlib
import os
import random
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiktoken.model
from tiktoken_ext import openai_public

from agent_sandbox import Result, count_tokens, truncate
from agent_sandbox._rendering import vocabulary
from agent_sandbox._rendering.encodings import ALIASES, ENCODINGS

DATA = b"YQ== 0\nYg== 1\n"
SHA256 = hashlib.sha256(DATA).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        with suppress(ConnectionError):
            if self.path == "/drip":  # never silent for long enough to trip a read timeout
                self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                while not self.server.closing.wait(0.02):
                    self.wfile.write(b"x")
                return
            self.send_response(404 if self.path == "/missing" else 200)
            self.end_headers()
            self.wfile.write({"/wrong": b"<html>", "/huge": DATA * 1000}.get(self.path, DATA))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_DOWNLOADS", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.closing = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def empty_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path / "tiktoken"))
    monkeypatch.setattr(vocabulary, "_loaded", {})


def put(folder, url, data):
    folder.mkdir(parents=True)
    path = folder / hashlib.sha1(url.encode()).hexdigest()
    path.write_bytes(data)
    return path


def test_tiktokens_cache_comes_before_a_download(server, tmp_path):
    put(tmp_path / "tiktoken", server.url, DATA)
    assert vocabulary.find(server.url, SHA256) == DATA
    assert server.requests == []


def test_a_damaged_copy_is_passed_over_and_left_alone(server, tmp_path):
    damaged = put(tmp_path / "tiktoken", server.url, b"half")
    assert vocabulary.find(server.url, SHA256) == DATA
    assert damaged.read_bytes() == b"half"


def test_a_download_is_kept_for_the_next_process(server, tmp_path):
    environment = dict(os.environ)
    assert [vocabulary.find(server.url, SHA256) for _ in range(2)] == [DATA, DATA]
    assert len(server.requests) == 1
    assert len(list((tmp_path / "home" / "vocabularies").iterdir())) == 1
    assert dict(os.environ) == environment


def test_a_cache_that_cannot_be_written_does_not_lose_the_download(server, tmp_path):
    (tmp_path / "home").write_text("a file, not a folder")
    assert vocabulary.find(server.url, SHA256) == DATA


def test_downloads_can_be_forbidden(server, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_DOWNLOADS", "0")
    with pytest.raises(vocabulary.UnavailableError, match="AGENT_SANDBOX_DOWNLOADS"):
        vocabulary.find(server.url, SHA256)
    assert server.requests == []


@pytest.mark.parametrize(
    ("path", "reason"),
    [("/missing", "404"), ("/wrong", "SHA-256"), ("/huge", "too large"), ("/drip", "Timeout")],
)
def test_a_bad_download_gives_its_reason_and_is_not_kept(
    server, monkeypatch, tmp_path, path, reason
):
    monkeypatch.setattr(vocabulary, "MAX_DOWNLOAD_BYTES", 1000)
    if path == "/drip":
        monkeypatch.setattr(vocabulary, "DOWNLOAD_SECONDS", 0.3)
    with pytest.raises(vocabulary.UnavailableError, match=f"{reason}.* Save {server.url}"):
        vocabulary.find(server.url + path, SHA256)
    assert not (tmp_path / "home").exists()


def test_without_a_vocabulary_bytes_are_counted_after_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(vocabulary, "_other_caches", tuple)
    assert count_tokens("héllo") == 6
    for budget in (16, 200):
        assert budget * 0.8 < len(truncate("語" * 1000, budget).encode()) <= budget
        assert len(Result(text="語" * 1000).render(budget).encode()) <= budget
    assert Result().render(16) == "[No output.]"
    (warning,) = caplog.messages
    assert "o200k_base.tiktoken as " in warning


def test_an_encoding_from_a_newer_tiktoken_is_not_left_to_download(monkeypatch, caplog):
    monkeypatch.setitem(openai_public.ENCODING_CONSTRUCTORS, "future_base", lambda: 1 / 0)
    monkeypatch.setitem(tiktoken.model.MODEL_TO_ENCODING, "future-model", "future_base")
    assert count_tokens("héllo", model="future-model") == 6
    assert vocabulary.load("future_base") is None
    assert "this version of tiktoken" in caplog.text


def test_every_encoding_of_tiktokens_is_known():
    assert {*ENCODINGS, *ALIASES} == set(openai_public.ENCODING_CONSTRUCTORS)


@pytest.mark.parametrize("name", [*ENCODINGS, *ALIASES])
def test_an_encoding_is_defined_as_tiktoken_defines_it(monkeypatch, name):
    def source(url, expected_hash):
        return url, expected_hash

    spec = ENCODINGS[ALIASES.get(name, name)]
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", source)
    monkeypatch.setattr(openai_public, "data_gym_to_mergeable_bpe_ranks", dict)
    theirs = openai_public.ENCODING_CONSTRUCTORS[name]()
    assert theirs["pat_str"] == spec.pattern
    if name != "gpt2":  # tiktoken reads gpt2's vocabulary from files in an older format.
        assert theirs["mergeable_ranks"] == (spec.url, spec.sha256)


@pytest.mark.parametrize("name", ["o200k_base", "cl100k_base"])
def test_counts_equal_tiktokens_own(tokens, name):
    rng = random.Random(0)
    pieces = [*"aZ9 \t\r\n'/.é語🙂\u0301", "'LL", "word", "12345", "   ", "<|endoftext|>"]
    texts = ["".join(rng.choices(pieces, k=60)) for _ in range(300)]
    for text in [Path(__file__).read_text(), *texts]:
        assert count_tokens(text, model=name) == tokens(text, name)


def test_imports_are_lazy_and_llama_indexs_copy_is_used_without_importing_it():
    script = """
import sys, threading, agent_sandbox
assert not {"tiktoken", "httpx"} & set(sys.modules)
assert agent_sandbox.count_tokens("hello world", model="gpt-4") == 2
assert not {"llama_index", "httpx"} & set(sys.modules)
assert threading.active_count() == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
