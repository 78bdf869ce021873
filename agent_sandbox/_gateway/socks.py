"""Asks a SOCKS5 proxy for a connection."""

from socksio import SOCKSError, socks5

from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._gateway.streams import ServerStream

_NAME_TYPE = 3
_ADDRESS_BYTES = {1: 4, 4: 16}


async def tunnel(stream: ServerStream, host: str, port: int, login: tuple[str, str] | None) -> None:
    """Turn a connection to the proxy into one to the host."""
    try:
        await _log_in(stream, login)
        command = socks5.SOCKS5CommandRequest.from_address(
            socks5.SOCKS5Command.CONNECT, (host, port)
        )
        await stream.write(command.dumps())
        reply = socks5.SOCKS5Reply.loads(await _read_reply(stream))
    except SOCKSError:
        raise Unreachable("the host's proxy does not speak SOCKS5") from None
    if reply.reply_code is not socks5.SOCKS5ReplyCode.SUCCEEDED:
        raise Unreachable(f"the host's proxy refused it ({reply.reply_code.name})")


async def _log_in(stream: ServerStream, login: tuple[str, str] | None) -> None:
    with_password = socks5.SOCKS5AuthMethod.USERNAME_PASSWORD
    offered = [socks5.SOCKS5AuthMethod.NO_AUTH_REQUIRED]
    if login:
        offered.append(with_password)
    await stream.write(socks5.SOCKS5AuthMethodsRequest(offered).dumps())
    method = socks5.SOCKS5AuthReply.loads(await _read(stream, 2)).method
    if method not in offered:
        raise Unreachable("the host's proxy wants another kind of login")
    if login and method is with_password:
        name, password = login
        await stream.write(
            socks5.SOCKS5UsernamePasswordRequest(name.encode(), password.encode()).dumps()
        )
        if not socks5.SOCKS5UsernamePasswordReply.loads(await _read(stream, 2)).success:
            raise Unreachable("the host's proxy refused its login")


async def _read_reply(stream: ServerStream) -> bytes:
    """Read no further than its end, since a server that speaks first may follow at once."""
    start = await _read(stream, 4)
    if start[3] == _NAME_TYPE:
        start += await _read(stream, 1)
        address_bytes = start[4]
    else:
        address_bytes = _ADDRESS_BYTES.get(start[3], 0)
    return start + await _read(stream, address_bytes + 2)


async def _read(stream: ServerStream, count: int) -> bytes:
    data = b""
    while len(data) < count:
        more = await stream.read()
        if not more:
            raise Unreachable("the host's proxy hung up")
        data += more
    stream.put_back(data[count:])
    return data[:count]
