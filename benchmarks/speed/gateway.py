"""Downloads from a loopback server through the gateway: the rate limit, and flat memory."""

import resource
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from measure import Figure, Row, expect

from agent_sandbox import Image, Policy, Sandbox

_PIECE = bytes(50_000)
_KBPS = 8000
_SECONDS = 5


class _Server(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(int(self.path[1:]))

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(0)

    def _answer(self, size):
        self.send_response(200)
        self.send_header("Content-Length", str(size))
        self.end_headers()
        for _ in range(size // len(_PIECE)):
            self.wfile.write(_PIECE)

    def log_message(self, *_):
        pass


_CLIENT = """
import time, urllib.request
def seconds_for(down=0, up=None):
    began = time.monotonic()
    size = 0
    method = "PUT" if up else "GET"
    request = urllib.request.Request(f"http://{place}/{down}", up and bytes(up), method=method)
    with urllib.request.urlopen(request) as reply:
        while piece := reply.read(1 << 20):
            size += len(piece)
    assert size == down
    return time.monotonic() - began
"""


def _seconds(sandbox, arguments):
    result = sandbox.run_code(f"seconds_for({arguments})", timeout=900)
    expect(result.error, None)
    return float(result.value)


def _peak_mb():
    return Figure(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6, unit="MB")


def rows(backend="gvisor", kbps=_KBPS, large_mb=1000):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        place = f"127.0.0.1:{server.server_port}"

        def connected(**limits):
            policy = Policy(network=[place], memory_mb=256, **limits)
            sandbox = Sandbox(policy, image=Image.minimal(), backend=backend)
            expect(sandbox.run_code(f"place = {place!r}\n{_CLIENT}\nseconds_for()").error, None)
            return sandbox

        with connected() as sandbox:
            _seconds(sandbox, f"down={large_mb * 10_000}")
            before = _peak_mb()
            _seconds(sandbox, f"down={large_mb * 1_000_000}")
            what = f"the host process's peak memory, {large_mb:,} MB through the gateway"
            yield Row(what, _peak_mb(), "after a hundredth of that", before, 1.1)
        size = kbps * 125 * _SECONDS
        with connected(bandwidth_kbps=kbps) as sandbox:
            for way in ("down", "up"):
                rates = [size / 125 / _seconds(sandbox, f"{way}={size}") for _ in range(3)]
                rate = Figure.of(rates, "kbit/s")
                limit = Figure(kbps, unit="kbit/s")
                yield Row(f"{way}load rate", rate, "`bandwidth_kbps`", limit, 1.25)
        server.shutdown()
