"""Classifies IP addresses as public, private or forbidden."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal

Address = IPv4Address | IPv6Address
AddressClass = Literal["public", "private", "forbidden"]

_FORBIDDEN = (
    # These are unspecified, multicast or reserved.
    ip_network("0.0.0.0/8"),
    ip_network("224.0.0.0/3"),
    ip_network("::/128"),
    ip_network("ff00::/8"),
    # Most clouds' metadata services are link-local.
    ip_network("169.254.0.0/16"),
    ip_network("fe80::/10"),
    # These are the metadata services that are not.
    ip_network("100.100.100.200/32"),  # Alibaba
    ip_network("168.63.129.16/32"),  # Azure
    ip_network("192.0.0.0/24"),  # Oracle
    ip_network("fd00:ec2::/32"),  # AWS
    ip_network("fd20:ce::254/128"),  # Google
    ip_network("fd00:c1::a9fe:a9fe/128"),  # Oracle
)
_GLOBAL_UNICAST = ip_network("2000::/3")
# These IPv6 addresses stand for the IPv4 address in their last 32 bits.
_TRANSLATED = tuple(map(ip_network, ("::/96", "::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96")))
_LOCALLY_TRANSLATED = ip_network("64:ff9b:1::/48")


def parse_ip(host: str) -> Address | None:
    """Return the host as an IP address, or None if it is not one."""
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = parse_ip(host)
    return address is not None and address.is_loopback


def classify_address(address: Address) -> AddressClass:
    """Classify an address, taking into account any IPv4 address that is embedded in it."""
    if isinstance(address, IPv6Address):
        address = IPv6Address(int(address))  # This drops the zone.
    if any(address in network for network in _FORBIDDEN):
        return "forbidden"
    if isinstance(address, IPv4Address):
        return "public" if address.is_global else "private"
    if address.is_loopback:
        return "private"
    if any(address in network for network in _TRANSLATED):
        return classify_address(_last_32_bits(address))
    tunneled = _tunneled_addresses(address)
    if any(classify_address(inner) == "forbidden" for inner in tunneled):
        return "forbidden"
    is_public = address in _GLOBAL_UNICAST and address.is_global and not tunneled
    return "public" if is_public else "private"


def _tunneled_addresses(address: IPv6Address) -> list[IPv4Address]:
    """Return the IPv4 addresses inside a local NAT64, Teredo or 6to4 address."""
    if address in _LOCALLY_TRANSLATED:
        return [_last_32_bits(address)]
    if address.teredo is not None:
        return list(address.teredo)
    if address.sixtofour is not None:
        return [address.sixtofour]
    return []


def _last_32_bits(address: IPv6Address) -> IPv4Address:
    return IPv4Address(int(address) & 0xFFFF_FFFF)
