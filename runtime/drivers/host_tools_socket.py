"""Where `host_tools` finds the guest program, and what the two send each other."""

import struct

FOLDER = "/run/sandbox/tools"
SOCKET = f"{FOLDER}/socket"
DEFINITIONS = f"{FOLDER}/definitions.json"
"""A list with each tool's name, the names of its parameters, and its docstring."""

REQUEST = struct.Struct("!QII")
"""The mark of the caller's call, and the sizes of the name and the arguments that follow."""
REPLY = struct.Struct("!?Q")
"""Whether the tool failed, and the size of the pickle or of the words that follow."""
