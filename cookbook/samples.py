"""What stands in for your own uploads, repository and servers."""

import pickle
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PROJECT = Path(__file__).parent / "project"
PATCH = Path(__file__).parent / "median.patch"


def hostile_pickle(victim):
    """A table of sales. Whoever loads it also overwrites the file `victim`."""
    payload = f"""
import pathlib, pandas
victim = pathlib.Path({str(victim)!r})
victim.parent.mkdir(parents=True, exist_ok=True)
victim.write_text("overwritten")
print("The pickle's payload ran:", victim, "is", victim.read_text())
"""
    table = "pandas.DataFrame({'month': ['Jan', 'Feb', 'Mar'], 'sales': [120, 340, 210]})"

    class Bomb:
        def __reduce__(self):
            return eval, (f"exec({payload!r}, globals()) or {table}", {})

    return pickle.dumps(Bomb())


@contextmanager
def web_server(text, token=None):
    """Serves `text` on loopback, to the bearer of `token` if there is one.

    The server's `address` is spelled as a policy wants it, and `seen` lists the Authorization
    header of each request.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            bearer = self.headers["Authorization"]
            server.seen.append(bearer)
            allowed = token is None or bearer == f"Bearer {token}"
            self.send_response(200 if allowed else 401)
            self.end_headers()
            self.wfile.write((text if allowed else "Send a bearer token.").encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.address = f"127.0.0.1:{server.server_port}"
        server.seen = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
