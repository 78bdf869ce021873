"""Describes an exception as a script's author would see it: with none of the driver's frames."""

from __future__ import annotations

import os
import traceback

from .. import host_tools_socket
from ..messages import Error
from .truncation import truncate

_DRIVER_FOLDER = os.path.dirname(__file__)
_OUR_FOLDERS = (_DRIVER_FOLDER, host_tools_socket.FOLDER)
_CELLS = ("<cell", "<timed ")


def describe(error: BaseException) -> Error:
    name = truncate(type(error).__name__)
    try:
        summary = traceback.TracebackException.from_exception(error)
        _drop_our_frames(summary)
        text = "".join(summary.format()).rstrip("\n")
        return {"name": name, "message": truncate(str(summary)), "traceback": truncate(text)}
    except BaseException:  # Memory ran out, or the exception's class misbehaves.
        return {"name": name, "message": "", "traceback": name}


def _drop_our_frames(summary: traceback.TracebackException) -> None:
    pending = [summary]
    while pending:
        link = pending.pop()
        frames = list(link.stack)
        if frames and _is_ours(frames[0].filename):
            # Whatever stands between us and the code, such as the event loop, is ours too.
            cells = (n for n, frame in enumerate(frames) if frame.filename.startswith(_CELLS))
            frames = frames[next(cells, len(frames)) :]
        link.stack[:] = [frame for frame in frames if not _is_ours(frame.filename)]
        related = [link.__cause__, link.__context__]
        related += getattr(link, "exceptions", None) or []
        pending += [other for other in related if other is not None]


def _is_ours(filename: str) -> bool:
    return filename.startswith(_OUR_FOLDERS) or "/IPython/" in filename
