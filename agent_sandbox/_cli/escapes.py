"""Keeps a guest's bytes from commanding the user's terminal. Input may be cut anywhere."""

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
_LONGEST_SEQUENCE = 4096
_OTHER_SCREEN = re.compile(r"\x1b\[\?(?:1049|1047|47)([hl])")
# Colours, character set, keypad, cursor, wrapping, mouse, focus, paste, key protocols, margins.
_USUAL_MODES = (
    "\x1b[0m\x1b(B\x0f\x1b>\x1b[4l\x1b[?25;7h\x1b[?1;5;1000;1002;1003;1004;1006;2004l"
    "\x1b[<99u\x1b[>4m\x1b7\x1b[r\x1b8"
)


class PlainText:
    """Drops colours, and spells out every other control code but tab and line ends."""

    def __init__(self, *, redraws: bool) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._control = re.compile(f"[{_CONTROL}]" if redraws else f"[{_CONTROL}\r]")

    def __call__(self, data: bytes) -> bytes:
        text = _COLOUR.sub("", self._decoder.decode(data, final=not data)).replace("\r\n", "\n")
        return self._control.sub(lambda found: ascii(found[0])[1:-1], text).encode()


class Screen:
    """Passes what draws. Drops what reaches further: clipboard, title, window, printer, files."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._on_other_screen = False

    def __call__(self, data: bytes) -> bytes:
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        return _SEQUENCE.sub(self._vet, text).encode()

    def reset(self) -> bytes:
        """What undoes the modes that a program may have left on."""
        return ("\x1b[?1049l" * self._on_other_screen + _USUAL_MODES).encode()

    def _vet(self, found: re.Match[str]) -> str:
        if found["unfinished"] and len(found[0]) <= _LONGEST_SEQUENCE:
            self._unfinished = found[0]
        if switch := _OTHER_SCREEN.fullmatch(found[0]):
            self._on_other_screen = switch[1] == "h"
        return found["drawing"] or ""


def harmless(text: str) -> str:
    return PlainText(redraws=False)(text.encode(errors="backslashreplace")).decode()
