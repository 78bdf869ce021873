"""Decides, with no I/O, what a policy allows. A refusal raises `Blocked`."""

from collections.abc import Iterable
from ipaddress import ip_address

from agent_sandbox._policy import Policy
from agent_sandbox._policy.addresses import classify_address, is_loopback, parse_ip
from agent_sandbox._policy.network import (
    ANY_PUBLIC_HOST,
    WEB_PORTS,
    Rule,
    canonical_host,
    host_and_port,
    parse_rule,
)
from agent_sandbox._policy.secrets import including_withheld

_MAX_RULES_SHOWN = 5


class _RequestError(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        """A clause that a model reads, so it must reveal nothing of the host."""


class Blocked(_RequestError):
    """The policy does not allow the lookup, connection or request."""


class Unreachable(_RequestError):
    """The policy allows the connection or request, but it failed."""


class Access:
    """The network rules of one policy."""

    def __init__(self, policy: Policy) -> None:
        self.rules = [parse_rule(entry) for entry in policy.network]
        self._private_hosts = policy.private_hosts
        self._secret_rules = [
            parse_rule(entry)
            for secret in including_withheld(policy.secrets)
            for entry in secret.hosts
        ]

    def ports_of(self, name: str) -> list[int]:
        """Return the ports on which the host may be reached."""
        ports = {port for rule in self._rules_naming(name) for port in rule.ports}
        if not ports:
            raise Blocked("the policy does not allow that host")
        return sorted(ports)

    def rules_for(self, host: str, port: int) -> list[Rule]:
        """Return the rules that allow a connection."""
        rules = [rule for rule in self._rules_naming(host) if port in rule.ports]
        if not rules:
            ports = ", ".join(map(str, self.ports_of(host)))
            raise Blocked(f"the policy allows that host only on port {ports}")
        return rules

    def is_plain_tcp(self, host: str, port: int) -> bool:
        """Return whether the connection may carry any protocol, with its TLS left unread."""
        allowed = any(rule.is_plain_tcp for rule in self.rules_for(host, port))
        return allowed and not self.may_know_a_secret(host, port)

    def may_know_a_secret(self, host: str, port: int) -> bool:
        """Return whether the host may have been sent a secret, which any later reply could echo."""
        ports = WEB_PORTS if port in WEB_PORTS else (port,)
        return any(
            rule.matches_destination(host, each) for rule in self._secret_rules for each in ports
        )

    def rules_for_request(self, host: str, port: int, method: str, path: str) -> list[Rule]:
        """Return the rules that allow an HTTP request."""
        rules = self.rules_for(host, port)
        allowing = [rule for rule in rules if rule.allows(method, path)]
        if not allowing:
            shown = ", ".join(map(str, rules[:_MAX_RULES_SHOWN]))
            raise Blocked(f"the policy allows only {shown}")
        return allowing

    def permitted_addresses(self, host: str, resolved: Iterable[str]) -> list[str]:
        """Return those of a host's addresses that may be dialled."""
        classes = {address: classify_address(ip_address(address)) for address in resolved}
        allowed = ("public", "private") if self.may_be_private(host) else ("public",)
        permitted = [address for address in classes if classes[address] in allowed]
        if permitted:
            return permitted
        if "private" in classes.values():
            raise Blocked("it has a private address, and is not in the policy's private_hosts")
        raise Blocked("it has a link-local, metadata or reserved address, which is never allowed")

    def may_be_private(self, host: str) -> bool:
        return parse_ip(host) is not None or host in self._private_hosts

    def must_be_seen_public(self, host: str, port: int) -> bool:
        """Return whether only `*` allows it, so that nobody has vouched for its name."""
        return all(rule.host == ANY_PUBLIC_HOST for rule in self.rules_for(host, port))

    def _rules_naming(self, host: str) -> list[Rule]:
        rules = [rule for rule in self.rules if rule.matches_host(host)]
        if host in self._private_hosts:
            return [rule for rule in rules if rule.host != ANY_PUBLIC_HOST]
        return rules


def check_name(what: str, given: str, host: str) -> None:
    """Block a TLS name or a Host header that names another host than the one that was dialled.

    A shared server picks its site by that name, whatever address the connection came to.
    """
    name = canonical_host(given)
    if name != host and not (name and _is_local(name) and _is_local(host)):
        raise Blocked(f"its {what} is {name or 'malformed'}, and must be {host_and_port(host)}")


def _is_local(host: str) -> bool:
    return host == "localhost" or is_loopback(host)
