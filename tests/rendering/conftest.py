import importlib.util
from pathlib import Path

import pytest
import tiktoken


@pytest.fixture(scope="session")
def bundled_vocabularies():
    (folder,) = importlib.util.find_spec("llama_index").submodule_search_locations
    return Path(folder, "core", "_static", "tiktoken_cache")


@pytest.fixture(scope="session")
def tokens(bundled_vocabularies):
    """Counts tokens through tiktoken's own loader, as a reference that is independent of ours."""

    def count(text, encoding="o200k_base"):
        return len(encodings[encoding].encode_ordinary(text))

    # With the files missing, tiktoken would go to the network.
    assert len(list(bundled_vocabularies.glob("[0-9a-f]*"))) >= 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(bundled_vocabularies))
        encodings = {name: tiktoken.get_encoding(name) for name in ("o200k_base", "cl100k_base")}
    return count


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_DOWNLOADS", "0")
