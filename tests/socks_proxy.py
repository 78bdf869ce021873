"""A SOCKS5 proxy on loopback, which connects to that port of loopback whatever name it is given."""

import socket
import socketserver
import threading
from contextlib import suppress

import pytest


class Handler(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        self.read(1)
        login = None
        if 2 in self.read_counted():
            self.wfile.write(b"\5\2")
            self.read(1)
            login = (self.read_counted().decode(), self.read_counted().decode())
            self.wfile.write(b"\1\1" if login[1] == "wrong" else b"\1\0")
            if login[1] == "wrong":
                return
        else:
            self.wfile.write(b"\5\0")
        is_name = self.read(4)[3] == 3
        host = self.read_counted().decode() if is_name else socket.inet_ntoa(self.read(4))
        port = int.from_bytes(self.read(2))
        self.server.requests.append((host, port, login))
        with socket.create_connection(("127.0.0.1", self.server.ports.get(port, port))) as server:
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            threading.Thread(target=copy, args=(self.connection, server), daemon=True).start()
            copy(server, self.connection)

    def read(self, count):
        return self.connection.recv(count, socket.MSG_WAITALL)

    def read_counted(self):
        return self.read(self.read(1)[0])


def copy(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


@pytest.fixture
def socks_proxy():
    """`requests` lists each host, port and login. `ports` maps a port to the one that is dialled."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        server.port = server.server_address[1]
        server.requests = []
        server.ports = {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
