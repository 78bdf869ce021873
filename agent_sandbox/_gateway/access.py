"""What a policy allows, with no I/O: each decision is a return value or a `Blocked`."""

from collections.abc import Iterable
from ipaddress import ip_address

from agent_sandbox._policy import Policy
from agent_sandbox._policy.addresses import is_loopback, literal, reach_of
from agent_sandbox._policy.network import WEB_PORTS, Rule, authority, canonical_host, parse_rule
from agent_sandbox._policy.secrets import every_known


class Blocked(Exception):
    """The policy does not allow it. The message is the reason, which a model reads."""


class Unreachable(Exception):
    """It is allowed, and did not work. The message is the reason, which a model reads."""


class Access:
    def __init__(self, policy: Policy) -> None:
        self.rules = [parse_rule(entry) for entry in policy.network]
        self._private_hosts = policy.private_hosts
        self._secret_rules = [
            parse_rule(entry) for secret in every_known(policy.secrets) for entry in secret.hosts
        ]

    def ports_of(self, name: str) -> list[int]:
        ports = {port for rule in self.rules if rule.names(name) for port in rule.ports}
        if not ports:
            raise Blocked("the policy does not allow that host")
        return sorted(ports)

    def rules_for(self, host: str, port: int) -> list[Rule]:
        if not (rules := [rule for rule in self.rules if rule.reaches(host, port)]):
            ports = ", ".join(map(str, self.ports_of(host)))
            raise Blocked(f"the policy allows that host only on port {ports}")
        return rules

    def is_plain_tcp(self, host: str, port: int) -> bool:
        allowed = any(rule.is_plain_tcp for rule in self.rules_for(host, port))
        return allowed and not self.may_know_a_secret(host, port)

    def may_know_a_secret(self, host: str, port: int) -> bool:
        """Such a host may also give it back in a later reply, to a request that carried none."""
        ports = WEB_PORTS if port in WEB_PORTS else (port,)
        return any(rule.reaches(host, same) for rule in self._secret_rules for same in ports)

    def rules_for_request(self, host: str, port: int, method: str, path: str) -> list[Rule]:
        rules = self.rules_for(host, port)
        if not (allowing := [rule for rule in rules if rule.allows(method, path)]):
            raise Blocked(f"the policy allows only {', '.join(map(str, rules[:5]))}")
        return allowing

    def permitted_addresses(self, host: str, resolved: Iterable[str]) -> list[str]:
        """Those of a host's addresses that may be dialled."""
        reaches = {address: reach_of(ip_address(address)) for address in resolved}
        wanted = ("public", "private") if self.may_be_private(host) else ("public",)
        if permitted := [address for address, reach in reaches.items() if reach in wanted]:
            return permitted
        if "private" in reaches.values():
            raise Blocked("it has a private address, and is not in the policy's private_hosts")
        raise Blocked("it has a link-local, metadata or reserved address, which is never allowed")

    def may_be_private(self, host: str) -> bool:
        return literal(host) is not None or host in self._private_hosts


def check_name(what: str, given: str, host: str) -> None:
    """A shared server picks its site by the name that it is told, whatever was dialled."""
    name = canonical_host(given)
    if name != host and not (name and _is_local(name) and _is_local(host)):
        raise Blocked(f"its {what} is {name or 'malformed'}, and must be {authority(host)}")


def _is_local(host: str) -> bool:
    return host == "localhost" or is_loopback(host)
