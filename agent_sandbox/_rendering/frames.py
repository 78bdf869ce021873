"""Folds the frames of libraries in a Python traceback, so that the user's own stand out."""

import re

_FRAME = re.compile(r'^  File "([^"\n]*)", line \d+, in .*\n(?:    .*\n)*', re.MULTILINE)
_LIBRARY = re.compile(
    r"/(?:site-|dist-|\.sandbox/)packages/(\w+)|/lib/python3[\w.]*/(?!\w+-packages)(\w+)"
    r"|^<frozen (\w+)|^(\w+)[\w/]*\.(?:pyx|pxi|pxd)$"
)
_FOLDED = r"  \[\d+ frames? in [^\n]*\]\n"
# A library that raises its own error again says nothing more by the first one.
_REPEATED_CAUSE = re.compile(
    rf"\ATraceback \(most recent call last\):\n{_FOLDED}(?P<error>[^\n]*)\n\n"
    r"(?:The above exception|During handling)[^\n]*\n\n"
)


def folded(frames: str, exception_line: str) -> str:
    """`frames` is a traceback without its last line."""
    pieces = []
    run: list[str] = []
    position = 0
    for frame in _FRAME.finditer(frames):
        library = _library_of(frame[1])
        if run and (library is None or frame.start() > position):
            pieces.append(_summary(run))
            run = []
        pieces.append(frames[position : frame.start()])
        position = frame.end()
        if library is None:
            pieces.append(frame[0])
        else:
            run.append(library)
    text = "".join([*pieces, _summary(run) if run else "", frames[position:]])
    cause = _REPEATED_CAUSE.match(text)
    return text[cause.end() :] if cause and cause["error"] == exception_line else text


def _library_of(path: str) -> str | None:
    match = _LIBRARY.search(path[:500])
    return None if match is None else next(filter(None, match.groups()))


def _summary(libraries: list[str]) -> str:
    names = list(dict.fromkeys(libraries))
    noun = "frame" if len(libraries) == 1 else "frames"
    return f"  [{len(libraries)} {noun} in {', '.join(names[:3])}{', …' * (len(names) > 3)}]\n"
