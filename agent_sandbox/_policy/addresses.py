"""Which addresses are public, which are private, and which nothing may ever reach."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal

Address = IPv4Address | IPv6Address
Reach = Literal["public", "private", "forbidden"]

_FORBIDDEN = tuple(
    map(
        ip_network,
        (
            *("0.0.0.0/8", "224.0.0.0/3", "::/128", "ff00::/8"),  # nobody, or everybody
            *("169.254.0.0/16", "fe80::/10"),  # link-local, where most metadata services are
            *("100.100.100.200/32", "168.63.129.16/32", "192.0.0.0/24"),  # Alibaba, Azure, Oracle
            *("fd00:ec2::/32", "fd20:ce::254/128", "fd00:c1::a9fe:a9fe/128"),  # AWS, Google, Oracle
        ),
    )
)
_GLOBAL_UNICAST = ip_network("2000::/3")
# IPv6 addresses that stand for the IPv4 address in their last 32 bits.
_TRANSLATED = tuple(map(ip_network, ("::/96", "::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96")))
_LOCALLY_TRANSLATED = ip_network("64:ff9b:1::/48")


def literal(host: str) -> Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return (address := literal(host)) is not None and address.is_loopback


def reach_of(address: Address) -> Reach:
    if isinstance(address, IPv6Address):
        address = IPv6Address(int(address))  # without its zone
    if any(address in network for network in _FORBIDDEN):
        return "forbidden"
    if isinstance(address, IPv4Address):
        return "public" if address.is_global else "private"
    if address.is_loopback:
        return "private"
    last_bits = IPv4Address(int(address) & 0xFFFF_FFFF)
    if any(address in network for network in _TRANSLATED):
        return reach_of(last_bits)
    tunnelled = [last_bits] if address in _LOCALLY_TRANSLATED else address.teredo or ()
    carried = [*tunnelled, *filter(None, [address.sixtofour])]
    if any(reach_of(inner) == "forbidden" for inner in carried):
        return "forbidden"
    is_public = address in _GLOBAL_UNICAST and address.is_global and not carried
    return "public" if is_public else "private"
