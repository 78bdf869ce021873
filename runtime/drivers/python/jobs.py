"""Tells the code's own threads from those that only wait to be given work."""

from __future__ import annotations

import linecache
import re
import sys
import threading
from types import FrameType

# These block in C, so only the calling line tells.
_BLOCKING_CALL = re.compile(r"\.(get|accept|_accept|recv\w*|readline)\((block)?\)|\.recv\w*\(")


def has_working_threads() -> bool:
    """The pools of native libraries run no Python, so they are not even listed."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return not all(map(_is_idle, frames.values()))


def waiting_for_work() -> list[threading.Thread]:
    frames = sys._current_frames()
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return [each for each in others if each.ident in frames and _waits(frames[each.ident])]


def _waits(frame: FrameType) -> bool:
    """Whether it waits on a queue, an event or a socket, and not merely for time to pass."""
    caller = frame.f_back.f_globals.get("__name__") if frame.f_back else None
    if _is_idle(frame) or caller == "queue" or frame.f_globals.get("__name__") == "selectors":
        return True
    return bool(_BLOCKING_CALL.search(linecache.getline(frame.f_code.co_filename, frame.f_lineno)))


def _is_idle(frame: FrameType) -> bool:
    place = (frame.f_globals.get("__name__"), frame.f_code.co_name)
    if place == ("threading", "wait") and frame.f_back is not None:
        # Only another thread can end a wait that has no timeout.
        return frame.f_locals.get("timeout") is None or _is_idle(frame.f_back)
    return place in (("concurrent.futures.thread", "_worker"), ("tqdm._monitor", "run"))
