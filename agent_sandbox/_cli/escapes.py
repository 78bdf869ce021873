"""Filters that keep a guest's output from controlling the terminal. Chunks may split anywhere."""

import codecs
import re

_COLOUR = re.compile(r"\x1b\[[0-9;:]{0,64}m")
_CONTROL = "\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069"
_SEQUENCE = re.compile(
    r"""
      (?P<string> \x1b [\]PX^_k] [^\x07\x1b]*+ (?: \x07 | \x1b\\ | (?=\x1b[^\\]) ) )
    | (?P<unfinished> \x1b (?: [\]PX^_k] [^\x07\x1b]*+ \x1b? | \[ [ -?]*+ | [ -/]*+ ) \Z )
    | (?P<drawing> \x1b (?: \[ [0-?]*+ [ -/]*+ [@-hj-su-~] | [()][0-B] | [78=>DEHMc] ) )
    | \x1b (?: \[ [ -?]*+ [@-~]? | [ -/]*+ [0-~]? )
    | [\x05\x80-\x9f]
    """,
    re.VERBOSE,
)
_MAX_SEQUENCE_CHARS = 4096
_ALTERNATE_SCREEN = re.compile(r"\x1b\[\?(?:1049|1047|47)([hl])")
# This resets colours, character set, keypad, cursor, wrapping, mouse, focus, paste, keyboard
# protocols and margins.
_DEFAULT_MODES = (
    "\x1b[0m\x1b(B\x0f\x1b>\x1b[4l\x1b[?25;7h\x1b[?1;5;1000;1002;1003;1004;1006;2004l"
    "\x1b[<99u\x1b[>4m\x1b7\x1b[r\x1b8"
)


class PlainText:
    """Drops colours, and escapes every other control code except tab and line endings."""

    def __init__(self, *, redraws: bool) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._control = re.compile(f"[{_CONTROL}]" if redraws else f"[{_CONTROL}\r]")

    def __call__(self, data: bytes) -> bytes:
        text = _COLOUR.sub("", self._decoder.decode(data, final=not data)).replace("\r\n", "\n")
        return self._control.sub(lambda found: ascii(found[0])[1:-1], text).encode()


class Screen:
    """Passes sequences that draw, and drops those for the clipboard, title, window or printer."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._on_alternate_screen = False

    def __call__(self, data: bytes) -> bytes:
        text = self._unfinished + self._decoder.decode(data)
        self._unfinished = ""
        return _SEQUENCE.sub(self._filter, text).encode()

    def reset(self) -> bytes:
        """Return the sequences that undo any modes that a program left on."""
        leave_screen = "\x1b[?1049l" if self._on_alternate_screen else ""
        return (leave_screen + _DEFAULT_MODES).encode()

    def _filter(self, found: re.Match[str]) -> str:
        if found["unfinished"] and len(found[0]) <= _MAX_SEQUENCE_CHARS:
            self._unfinished = found[0]
        if switch := _ALTERNATE_SCREEN.fullmatch(found[0]):
            self._on_alternate_screen = switch[1] == "h"
        return found["drawing"] or ""


def escape_for_terminal(text: str) -> str:
    """Make text safe to print on a terminal."""
    return PlainText(redraws=False)(text.encode(errors="backslashreplace")).decode()
