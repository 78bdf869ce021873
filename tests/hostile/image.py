"""The image whose guest program is double.py."""

from pathlib import Path

from agent_sandbox import Image

_PROGRAM = b"#!/usr/local/bin/python -IS\n" + Path(__file__).with_name("double.py").read_bytes()
HOSTILE = Image([], files={"/sbin/sandbox-init": _PROGRAM})
