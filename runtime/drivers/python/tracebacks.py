"""Describes an exception as a script's author would see it: with none of the driver's frames."""

from __future__ import annotations

import os
import traceback

_OURS = os.path.dirname(__file__)


def describe(error: BaseException) -> dict[str, str]:
    name = type(error).__name__
    try:
        summary = traceback.TracebackException.from_exception(error)
        _drop_our_frames(summary)
        text = "".join(summary.format()).rstrip("\n")
        return {"name": name, "message": str(summary), "traceback": text}
    except BaseException:  # out of memory, or an exception class that misbehaves
        return {"name": name, "message": "", "traceback": name}


def _drop_our_frames(summary: traceback.TracebackException) -> None:
    pending = [summary]
    while pending:
        link = pending.pop()
        frames = list(link.stack)
        if frames and frames[0].filename.startswith(_OURS):
            # Whatever stands between us and the code, such as the event loop, is ours too.
            cells = (n for n, frame in enumerate(frames) if frame.filename.startswith("<cell"))
            frames = frames[next(cells, len(frames)) :]
        link.stack[:] = [frame for frame in frames if not frame.filename.startswith(_OURS)]
        related = (link.__cause__, link.__context__, *(getattr(link, "exceptions", None) or ()))
        pending += [other for other in related if other is not None]
