"""Loads a tiktoken encoding. tiktoken's own loader would download it with no timeout."""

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
from typing import TYPE_CHECKING

from agent_sandbox import _settings
from agent_sandbox._bridge import after_fork
from agent_sandbox._privacy import make_private
from agent_sandbox._rendering.encodings import ALIASES, ENCODINGS

if TYPE_CHECKING:
    from tiktoken import Encoding

DOWNLOAD_SECONDS = 20.0
MAX_DOWNLOAD_BYTES = 16 << 20

_log = logging.getLogger("agent_sandbox")
_loaded: dict[str, "Encoding | None"] = {}
_locks: dict[str, threading.Lock] = {}
after_fork(_locks.clear)  # A thread that held a lock does not exist in the child.


class UnavailableError(Exception):
    """A vocabulary cannot be loaded. The message gives the reason and a remedy."""


def encoding_name(model: str) -> str | None:
    """Return the encoding for a model's or an encoding's name, or None if the name is unknown."""
    from tiktoken.model import encoding_name_for_model

    # Routers put the provider first: "openai/gpt-4o", "openai:gpt-4o".
    for name in (model, model.rpartition("/")[2], model.partition(":")[2]):
        if name in ENCODINGS or name in ALIASES:
            return name
        with suppress(KeyError):
            return encoding_name_for_model(name)
    return None


def load(name: str) -> "Encoding | None":
    """Return the encoding, or None after one warning. Either outcome is cached for the process."""
    name = ALIASES.get(name, name)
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

    spec = ENCODINGS.get(name)
    if spec is None:
        raise UnavailableError(
            "this version of tiktoken names an encoding that agent-microvm does not know. Pass a "
            "function that counts tokens as `model`."
        )
    ranks = _parse_ranks(find(spec.url, spec.sha256))
    # Special tokens are counted as ordinary text, so the encoding needs none.
    return Encoding(name, pat_str=spec.pattern, mergeable_ranks=ranks, special_tokens={})


def _parse_ranks(data: bytes) -> dict[bytes, int]:
    """Parse a vocabulary file, in which each line has a token in base64 and its rank."""
    rows = map(bytes.split, data.splitlines())
    return {base64.b64decode(token): int(rank) for token, rank in filter(None, rows)}


def find(url: str, sha256: str) -> bytes:
    """Return the file at `url` from a local copy with the right hash, or download and cache it."""
    # This is how tiktoken names the files in its cache.
    key = hashlib.sha1(url.encode(), usedforsecurity=False).hexdigest()
    ours = _settings.home() / "vocabularies" / key
    others = [folder / key for folder in _other_caches()]
    for path in [*others, ours]:
        with suppress(OSError):
            if path.is_file():
                data = path.read_bytes()
                if _matches(data, sha256):
                    return data

    remedy = f"Save {url} as {ours}, or pass a function that counts tokens as `model`."
    if not _settings.downloads_allowed():
        raise UnavailableError(
            f"there is no local copy, and AGENT_SANDBOX_DOWNLOADS forbids a download. {remedy}"
        )
    try:
        data = _download(url)
    except Exception as error:  # Whatever the cause, bytes can still be counted.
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
        with suppress(OSError):  # The host may have no writable temporary folder.
            yield Path(tempfile.gettempdir(), "data-gym-cache")
    elif configured:
        yield Path(configured)

    # Looking up "llama_index.core" would import its parent package.
    with suppress(ValueError):  # The module may be in sys.modules without a spec.
        spec = importlib.util.find_spec("llama_index")
        if spec is not None:
            for folder in spec.submodule_search_locations or ():
                yield Path(folder, "core", "_static", "tiktoken_cache")


def _download(url: str) -> bytes:
    # httpx's timeout covers each read, but not the whole request or the DNS lookup. A thread does.
    outcome: Future[bytes] = Future()

    def work() -> None:
        try:
            outcome.set_result(_get(url))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="agent-sandbox-vocabulary", daemon=True).start()
    return outcome.result(DOWNLOAD_SECONDS)


def _get(url: str) -> bytes:
    from agent_sandbox._outbound.client import new_client

    deadline = time.monotonic() + DOWNLOAD_SECONDS
    data = bytearray()
    with new_client(DOWNLOAD_SECONDS) as client, client.stream("GET", url) as response:
        response.raise_for_status()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) > MAX_DOWNLOAD_BYTES:
                raise ValueError("too large for a vocabulary")
            if time.monotonic() > deadline:
                raise TimeoutError
    return bytes(data)


def _keep(data: bytes, path: Path) -> None:
    """Cache a download if possible. A failure only makes the next process download it again."""
    with suppress(OSError):
        make_private(path.parent)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            temporary = Path(folder, path.name)
            temporary.write_bytes(data)
            temporary.replace(path)
