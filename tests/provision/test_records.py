"""Several releases may share one cache, so each must read the records that the others write."""

import json

from agent_sandbox._cache.cache import Record

RELEASED_RECORD = {
    "version": 1,
    "label": "minimal",
    "bytes": 4096,
    "sources": ["layers/a"],
    "seal": {"files": 1, "outline": 2, "newest_ns": 3, "content": 4},
}


def test_a_released_record_is_read_and_written_back_unchanged(tmp_path):
    (tmp_path / "theirs.json").write_text(json.dumps(RELEASED_RECORD))
    Record.of(tmp_path / "theirs").save(tmp_path / "ours")
    assert json.loads((tmp_path / "ours.json").read_text()) == RELEASED_RECORD
