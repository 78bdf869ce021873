"""A large Result that is whole in memory, and small where its message is stored.

A checkpointer stores every message again at each step, so one large result would slow every turn.
"""

from typing import Any

from pydantic import SerializerFunctionWrapHandler, model_serializer

from agent_sandbox._rendering.values import recorded
from agent_sandbox._result import Display, Result, ToolCall

MAX_TEXT_BYTES = 64 * 1024
MAX_ARGUMENT_CHARACTERS = 16 * 1024
MAX_IMAGE_BYTES = 256 * 1024
_IMAGES = ("image/png", "image/jpeg")
_GAP = b"\n[...]\n"


def artifact_for(result: Result) -> Result:
    if _shortened(result) is result:
        return result
    return _LargeResult.model_construct(result.model_fields_set, **dict(result))


class _LargeResult(Result):
    """It is shortened only as a part of another model. pydantic calls none of its methods then."""

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return serialize(_shortened(self))

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return self._plain().model_dump(**options)

    def model_dump_json(self, **options: Any) -> str:
        return self._plain().model_dump_json(**options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and dict(self) == dict(other)

    def _plain(self) -> Result:
        return Result.model_construct(self.model_fields_set, **dict(self))


def _shortened(result: Result) -> Result:
    """The result itself, if it is small enough."""
    error = result.error
    texts = {"text": result.text, "stdout": result.stdout, "stderr": result.stderr}
    texts["value"] = result.value or ""
    texts["message"] = error.message if error else ""
    texts["traceback"] = error.traceback if error else ""
    sizes = {name: _size(text) for name, text in texts.items()}
    shares = _shares(sizes)
    displays = _fitting(result.displays, MAX_TEXT_BYTES - sum(shares.values()))
    tool_calls = _with_few_arguments(result.tool_calls)
    is_whole = shares == sizes and len(displays) == len(result.displays)
    if is_whole and tool_calls is None:
        return result
    cut = {name: _cut(texts[name], shares[name]) for name in texts if shares[name] < sizes[name]}
    # The other fields repeat parts of `text`, so their losses are not added up.
    dropped = max(sizes[name] - shares[name] for name in texts)
    changes: dict[str, object] = {name: cut[name] for name in cut if name in Result.model_fields}
    if "stdout" in cut:
        changes["raw_stdout"] = None
    if error is not None:
        parts = {name: cut[name] for name in cut if name not in changes}
        changes["error"] = error.model_copy(update=parts)
    changes["dropped_bytes"] = result.dropped_bytes + dropped
    if tool_calls is not None:
        changes["tool_calls"] = tool_calls
    if left_out := len(result.displays) - len(displays):
        note = f"{left_out} of {len(result.displays)} displays were too large to store."
        changes |= {"displays": displays, "notes": [*result.notes, note]}
    return result.model_copy(update=changes)


def _with_few_arguments(calls: list[ToolCall]) -> list[ToolCall] | None:
    """None if they are small enough as they are."""
    if sum(len(str(call.arguments)) for call in calls) <= MAX_ARGUMENT_CHARACTERS:
        return None
    share = MAX_ARGUMENT_CHARACTERS // len(calls)
    return [
        call.model_copy(update={"arguments": recorded(call.arguments, share)}) for call in calls
    ]


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _shares(sizes: dict[str, int]) -> dict[str, int]:
    """Short texts stay whole, and long ones divide the rest evenly."""
    shares: dict[str, int] = {}
    left = MAX_TEXT_BYTES
    for name in sorted(sizes, key=sizes.__getitem__):
        shares[name] = min(sizes[name], left // (len(sizes) - len(shares)))
        left -= shares[name]
    return shares


def _cut(text: str, size: int) -> str:
    """The start and the end of the text, in at most `size` bytes."""
    half = (size - len(_GAP)) // 2
    start = text[:half].encode(errors="replace")[:half]
    end = text[-half:].encode(errors="replace")[-half:]
    return (start + _GAP + end).decode(errors="ignore")


def _fitting(displays: list[Display], text_bytes: int) -> list[Display]:
    """A display cannot be cut. Those that are not images count as text."""
    left = {True: MAX_IMAGE_BYTES, False: text_bytes}
    kept = []
    for display in displays:
        is_image = display.mime in _IMAGES
        if len(display.data) <= left[is_image]:
            left[is_image] -= len(display.data)
            kept.append(display)
    return kept
