"""Tells the code's own threads from those that only wait to be given work."""

from __future__ import annotations

import sys
import threading
from types import FrameType


def has_working_threads() -> bool:
    """The pools of native libraries run no Python, so they are not even listed."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return not all(map(_is_idle, frames.values()))


def _is_idle(frame: FrameType) -> bool:
    place = (frame.f_globals.get("__name__"), frame.f_code.co_name)
    if place == ("threading", "wait") and frame.f_back is not None:
        # Only another thread can end a wait that has no timeout.
        return frame.f_locals.get("timeout") is None or _is_idle(frame.f_back)
    return place in (("concurrent.futures.thread", "_worker"), ("tqdm._monitor", "run"))
