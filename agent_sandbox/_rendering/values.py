"""Makes any value safe to record: plain JSON, of a bounded size."""

import math
from collections.abc import Collection, Mapping
from typing import Any

MAX_RECORDED_CHARACTERS = 16 * 1024
# Checkpointers store a result with MessagePack, which has no larger integers.
_MAX_INTEGER = 2**63 - 1
_CHARACTERS_PER_VALUE = 4
_CUT = "…"


def recorded(
    arguments: Mapping[str, Any], limit: float = MAX_RECORDED_CHARACTERS
) -> dict[str, Any]:
    """Beyond about `limit` characters, the rest is replaced by "…". Bytes are only counted."""
    return _Recorder(limit).mapping(arguments)


class _Recorder:
    def __init__(self, limit: float) -> None:
        self._left = limit

    def mapping(self, fields: Mapping[Any, Any]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for key, value in fields.items():
            if self._left <= 0:
                return kept | {_CUT: _CUT}
            name = self._text(str(key))
            kept[name] = self._value(value)
        return kept

    def _items(self, items: Collection[Any]) -> list[Any]:
        kept: list[Any] = []
        for item in items:
            if self._left <= 0:
                return [*kept, _CUT]
            kept.append(self._value(item))
        return kept

    def _value(self, value: Any) -> Any:
        self._left -= _CHARACTERS_PER_VALUE
        if value is None or type(value) is bool:
            return value
        if type(value) in (int, float) and abs(value) <= _MAX_INTEGER:
            return value
        if isinstance(value, bytes | bytearray):
            return f"<{len(value)} bytes>"
        if isinstance(value, Mapping):
            return self.mapping(value)
        if isinstance(value, Collection) and not isinstance(value, str):
            return self._items(value)
        return self._text(str(value))

    def _text(self, text: str) -> str:
        if len(text) > self._left:
            text = text[: max(math.floor(self._left), 0)] + _CUT
        self._left -= len(text)
        return text
