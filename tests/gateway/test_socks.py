"""The host's SOCKS5 proxy carries a guest's connections, and the requests to pip's index."""

import asyncio

import pytest

from agent_sandbox._gateway import proxies
from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._gateway.dialing import connect
from agent_sandbox._gateway.index.transport import index_client

FETCH = "import urllib.request as u; print(u.urlopen({!r}).status)"


@pytest.fixture
def through_proxy(socks_proxy, monkeypatch):
    def use(login="me:p%40ss@"):
        monkeypatch.setenv("ALL_PROXY", f"socks://{login}127.0.0.1:{socks_proxy.port}")

    return use


def test_a_guests_requests_go_through_it(make_sandbox, serve, socks_proxy, through_proxy):
    sandbox = make_sandbox(network=["api.example.com"])
    sandbox.run_code("1")
    socks_proxy.ports = {80: serve().port, 443: serve("api.example.com").port}
    through_proxy()
    for scheme in ("http", "https"):
        assert sandbox.run_code(FETCH.format(f"{scheme}://api.example.com/")).text == "200\n"
    assert not sandbox.run_code(FETCH.format("http://other.example.com/")).ok
    assert socks_proxy.requests == [("api.example.com", port, ("me", "p@ss")) for port in (80, 443)]


async def test_the_index_is_reached_through_it(serve, socks_proxy, through_proxy):
    socks_proxy.ports = {443: serve("index.example.com").port}
    through_proxy(login="")
    async with index_client({}) as client:
        assert (await client.get("https://index.example.com/")).status_code == 200
    assert socks_proxy.requests == [("index.example.com", 443, None)]


async def test_a_refused_login_is_named(socks_proxy, through_proxy):
    through_proxy(login="me:wrong@")
    proxy = proxies.proxy_for("db.example.com", 5432, "tcp")
    stream = await connect(proxy.host, proxy.port)
    with pytest.raises(Unreachable, match="refused its login"):
        await proxies.lead_to(proxy, stream, "db.example.com", 5432, "tcp")
    stream.close()


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (b"\5\0\5\0\0\1" + bytes(6) + b"greeting", "greeting"),
        (b"\5\0\5\0\0\3\4name\0\0greeting", "greeting"),
        (b"\5\0\5\0\0\4" + bytes(18) + b"greeting", "greeting"),
        (b"\5\0\5\5\0\1" + bytes(6), "the host's proxy refused it (CONNECTION_REFUSED)"),
        (b"\5\xff", "the host's proxy wants another kind of login"),
        (b"\5\0\5", "the host's proxy hung up"),
        (b"HTTP/1.1 400 Bad Request", "the host's proxy does not speak SOCKS5"),
    ],
    ids=range(7),
)
async def test_each_answer_is_read_to_its_end_and_no_further(monkeypatch, answer, outcome):
    async def reply(reader, writer):
        writer.write(answer)
        writer.write_eof()
        await reader.read()
        writer.close()

    async with await asyncio.start_server(reply, "127.0.0.1") as server:
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        proxy = proxies.proxy_for("db.example.com", 5432, "tcp")
        stream = await connect(proxy.host, proxy.port)
        try:
            await proxies.lead_to(proxy, stream, "db.example.com", 5432, "tcp")
            seen = (await stream.read()).decode()
        except Unreachable as error:
            seen = str(error)
        await stream.flush()
    assert seen == outcome
