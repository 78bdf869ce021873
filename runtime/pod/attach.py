"""The program of each exec: it gives its input and output to the link, and waits to be dropped.

Every claim of a warm pod waits for this to start, so it imports only what is built in.
"""

import _socket
import sys
import time

_LINK_ADDRESS = "/run/link"
_STANDARD_STREAMS = b"".join(fd.to_bytes(4, sys.byteorder) for fd in (0, 1))


def main() -> None:
    link = _socket.socket(_socket.AF_UNIX)
    # The link listens once the interpreter is ready. If it ends first, so does this container.
    while link.connect_ex(_LINK_ADDRESS):
        time.sleep(0.05)
    link.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _STANDARD_STREAMS)])
    link.recv(1)


if __name__ == "__main__":
    main()
