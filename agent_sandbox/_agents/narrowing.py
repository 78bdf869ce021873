"""How the policies of nested scopes, and then a tool's, combine: they only narrow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from agent_sandbox._config.inputs import NamedInputs, matches, visible
from agent_sandbox._policy import (
    ISOLATION_STRENGTH,
    Policy,
    Secret,
    installs,
    limit_that_root_defeats,
    network,
    secrets,
    set_fields,
)
from agent_sandbox._warnings import warn_once


def _lower(outer: float | None, inner: float | None) -> float | None:
    return min((limit for limit in (outer, inner) if limit is not None), default=None)


def _in_both(outer: Any, inner: Any) -> Any:
    """None stands for everything."""
    if outer is None:
        return inner
    if inner is None:
        return outer
    return tuple(name for name in inner if name in outer)


def _stronger(outer: Any, inner: Any) -> Any:
    return max(outer, inner, key=lambda isolation: ISOLATION_STRENGTH.get(isolation, -1))


# For each field of Policy, what holds where both the outer and the inner policy set it.
RULES: dict[str, Callable[[Any, Any], Any]] = {
    "timeout": min,
    "cpus": min,
    "memory_mb": min,
    "disk_mb": min,
    "max_processes": min,
    "max_output_bytes": min,
    "max_outputs_mb": min,
    "max_lifetime": _lower,
    "min_isolation": _stronger,
    "network": network.intersection,
    "private_hosts": _in_both,
    "bandwidth_kbps": _lower,
    "secrets": secrets.intersection,
    "allow_install": installs.intersection,
    "allow_programs": _in_both,
    "allow_root": min,
    # No list of globs says "matches both of these", so EffectivePolicy applies every list.
    "visible_inputs": lambda outer, inner: inner,
    "allow_tools": _in_both,
    "max_tool_calls": min,
    "tool_timeout": min,
}
LIMITS_ON_TOOLS = ("allow_tools", "max_tool_calls", "tool_timeout")
"""The host applies these to each call, so they can change while a sandbox lives on."""


@dataclass(frozen=True)
class EffectivePolicy:
    """The combined policy, and each list of patterns that a visible input must match."""

    policy: Policy
    input_filters: frozenset[tuple[str, ...]] = frozenset()

    def visible_inputs(self, inputs: NamedInputs) -> NamedInputs:
        for patterns in self.input_filters:
            inputs = visible(inputs, patterns)
        return inputs

    def shows(self, name: str) -> bool:
        return all(matches(name, patterns) for patterns in self.input_filters)


@lru_cache(maxsize=256)
def narrowed(outer: EffectivePolicy | None, inner: Policy) -> EffectivePolicy:
    fields = set_fields(outer.policy) if outer else {}
    private_hosts = (*fields.get("private_hosts", ()), *inner.private_hosts)
    for name, value in _limits_of(inner).items():
        if name in fields:
            value = _combined(name, fields[name], value, private_hosts)
        fields[name] = value
    filters = outer.input_filters if outer else frozenset()
    return EffectivePolicy(_policy_of(fields), filters | {inner.visible_inputs})


def restricted(current: EffectivePolicy, stored: Mapping[str, Any]) -> EffectivePolicy:
    """Narrow by a policy's dump. Unlike a scope, that grants nothing where `current` is unset.

    Raises ValueError for a dump that this release cannot read.
    """
    inner = Policy.model_validate({name: stored[name] for name in stored.keys() - {"secrets"}})
    limits = _limits_of(inner)
    if "secrets" in stored:
        limits["secrets"] = {
            name: Secret(secret._value, **stored["secrets"][name])
            for name, secret in current.policy.secrets.items()
            if name in stored["secrets"]
        }
    fields = set_fields(current.policy)
    for name, value in limits.items():
        in_force = getattr(current.policy, name)
        fields[name] = _combined(name, in_force, value, current.policy.private_hosts)
    return EffectivePolicy(_policy_of(fields), current.input_filters | {inner.visible_inputs})


def _limits_of(policy: Policy) -> dict[str, Any]:
    """`*` promises no private host, so beside it another policy cannot supply one."""
    implied = {"private_hosts": ()} if network.has_star(policy.network) else {}
    return implied | set_fields(policy)


def _combined(name: str, outer: Any, inner: Any, private_hosts: tuple[str, ...]) -> Any:
    if name == "network":
        return network.intersection(outer, inner, private_hosts)
    return RULES[name](outer, inner)


def _policy_of(fields: dict[str, Any]) -> Policy:
    if fields.get("allow_root") and (name := limit_that_root_defeats(fields)):
        warn_once(f"allow_root is off where another policy sets {name}, which root could lift.")
        fields["allow_root"] = False
    return Policy(**fields)


@lru_cache(maxsize=256)
def without_secret_values(effective: EffectivePolicy) -> object:
    """Equal for two policies if one sandbox can serve both, since no guest holds those values."""
    fields = set_fields(effective.policy)
    for name in LIMITS_ON_TOOLS:
        fields.pop(name, None)
    given = fields.pop("secrets", {})
    uses = {name: (secret.hosts, secret.header.lower()) for name, secret in given.items()}
    masked_hosts = {secret.hosts for secret in secrets.including_withheld(given)}
    return fields, uses, masked_hosts, effective.input_filters
