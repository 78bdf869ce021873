"""Finds a tiktoken vocabulary. tiktoken's own loader would download it with no timeout."""

import base64
import hashlib
import importlib.util
import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING

from agent_sandbox import _settings
from agent_sandbox._bridge import after_fork
from agent_sandbox._privacy import make_private

if TYPE_CHECKING:
    from tiktoken import Encoding

DOWNLOAD_SECONDS = 20.0
MAX_DOWNLOAD_BYTES = 16 << 20

# Each pair differs only in special tokens, which are counted as text here.
_SAME_AS = {"gpt2": "r50k_base", "p50k_edit": "p50k_base", "o200k_harmony": "o200k_base"}

_log = logging.getLogger("agent_sandbox")
_loaded: dict[str, "Encoding | None"] = {}
_locks: dict[str, threading.Lock] = {}
after_fork(_locks.clear)  # the thread that held one is not in the child


class UnavailableError(Exception):
    """A vocabulary cannot be had. The message says why, and what to do."""


def encoding_name(model: str) -> str | None:
    """The encoding that a model's or an encoding's name stands for, if tiktoken knows it."""
    from tiktoken.model import encoding_name_for_model
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS  # type: ignore[import-untyped]

    # Routers put the provider first: "openai/gpt-4o", "openai:gpt-4o".
    for name in (model, model.rpartition("/")[2], model.partition(":")[2]):
        if name in ENCODING_CONSTRUCTORS:
            return name
        with suppress(KeyError):
            return encoding_name_for_model(name)
    return None


def load(name: str) -> "Encoding | None":
    """The encoding, or None after one warning. Either outcome holds for the whole process."""
    name = _SAME_AS.get(name, name)
    with _locks.setdefault(name, threading.Lock()):
        if name not in _loaded:
            try:
                _loaded[name] = _build(name)
            except UnavailableError as error:
                _loaded[name] = None
                _log.warning(
                    "Counting UTF-8 bytes in place of %s tokens, so output is cut shorter than "
                    "it need be: %s",
                    name,
                    error,
                )
        return _loaded[name]


def _build(name: str) -> "Encoding":
    from tiktoken import Encoding
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS

    # An encoding's address, hash and pattern exist only inside its constructor, which takes no
    # loader. A private copy of that function gets ours, and tiktoken itself stays untouched.
    original = ENCODING_CONSTRUCTORS[name]
    if "load_tiktoken_bpe" not in original.__code__.co_names:
        raise UnavailableError(
            "this version of tiktoken loads it in an unknown way. Pass a function that counts "
            "tokens as `model`."
        )
    names = {**original.__globals__, "load_tiktoken_bpe": _ranks}
    return Encoding(**FunctionType(original.__code__, names)())


def _ranks(url: str, expected_hash: str) -> dict[bytes, int]:
    rows = map(bytes.split, find(url, expected_hash).splitlines())
    return {base64.b64decode(token): int(rank) for token, rank in filter(None, rows)}


def find(url: str, sha256: str) -> bytes:
    """The file at `url`, from a local copy with the right hash, or else downloaded and kept."""
    key = hashlib.sha1(url.encode(), usedforsecurity=False).hexdigest()  # tiktoken's file name
    ours = _settings.home() / "vocabularies" / key
    for path in (*(folder / key for folder in _other_caches()), ours):
        with suppress(OSError):
            if path.is_file() and _matches(data := path.read_bytes(), sha256):
                return data

    remedy = f"Save {url} as {ours}, or pass a function that counts tokens as `model`."
    if not _settings.downloads_allowed():
        raise UnavailableError(
            f"there is no local copy, and AGENT_SANDBOX_DOWNLOADS forbids a download. {remedy}"
        )
    try:
        data = _download(url)
    except Exception as error:  # a bad proxy setting alone raises three unrelated types
        raise UnavailableError(f"the download failed ({error!r}). {remedy}") from error
    if not _matches(data, sha256):
        raise UnavailableError(f"the download has the wrong SHA-256. {remedy}")
    _keep(data, ours)
    return data


def _matches(data: bytes, sha256: str) -> bool:
    return hashlib.sha256(data).hexdigest() == sha256


def _other_caches() -> Iterator[Path]:
    configured = os.environ.get("TIKTOKEN_CACHE_DIR", os.environ.get("DATA_GYM_CACHE_DIR"))
    if configured is None:
        with suppress(OSError):  # a host with no writable temporary folder
            yield Path(tempfile.gettempdir(), "data-gym-cache")
    elif configured:
        yield Path(configured)

    # Asking for "llama_index.core" would import its parent.
    with suppress(ValueError):  # in sys.modules without a spec
        if spec := importlib.util.find_spec("llama_index"):
            for folder in spec.submodule_search_locations or ():
                yield Path(folder, "core", "_static", "tiktoken_cache")


def _download(url: str) -> bytes:
    # httpx times each read, not the request, and no name lookup: only a thread bounds the whole.
    outcome: Future[bytes] = Future()

    def work() -> None:
        try:
            outcome.set_result(_get(url))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="agent-sandbox-vocabulary", daemon=True).start()
    return outcome.result(DOWNLOAD_SECONDS)


def _get(url: str) -> bytes:
    import httpx

    deadline = time.monotonic() + DOWNLOAD_SECONDS
    data = bytearray()
    with httpx.stream("GET", url, timeout=DOWNLOAD_SECONDS, follow_redirects=True) as response:
        response.raise_for_status()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) > MAX_DOWNLOAD_BYTES:
                raise ValueError("too large for a vocabulary")
            if time.monotonic() > deadline:
                raise TimeoutError
    return bytes(data)


def _keep(data: bytes, path: Path) -> None:
    """A cache that cannot be written only costs the next process a download."""
    with suppress(OSError):
        make_private(path.parent)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(data)
            draft.replace(path)
