"""What not every backend can do, and the one place where a lack becomes a refusal."""

from collections.abc import Iterable, Mapping
from typing import Literal

from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._policy import ISOLATION_STRENGTH, Isolation, Policy
from agent_sandbox._policy.addresses import literal
from agent_sandbox._policy.network import parse_rule

Feature = Literal[
    "snapshots",
    "pause",
    "mounts",  # by the guest program, which is then the guest's root
    "addresses",  # other than 127.x and ::1 on the guest's loopback, to stand in for a host
    "shared_disk",  # one size for all writable folders, rather than a part of it for each
    "cpus",
    "memory_mb",
    "disk_mb",
    "max_processes",
]

_LIMITS: tuple[Feature, ...] = ("cpus", "memory_mb", "disk_mb", "max_processes")
_WHAT_IT_TAKES_TO: dict[Feature, str] = {
    "snapshots": "fork, save or load a sandbox",
    "pause": "pause a sandbox",
    "mounts": "enforce the policy's allow_programs",
    "addresses": "allow a bare IP address in the policy's network",
    "shared_disk": "give the writable folders one size",
    **{limit: f"enforce the policy's {limit}" for limit in _LIMITS},
}
WITHOUT_PRIVILEGES: Mapping[Feature, str] = {
    "snapshots": 'it has no snapshots. Use backend="auto".',
    "pause": 'it cannot stop a guest and go on later. Use backend="auto".',
    "mounts": 'its guest has no privileges, so nothing can hide a program. Use backend="auto", or '
    "leave allow_programs unset.",
    "addresses": "its guest has no privileges, and can stand in only for names and for 127.x "
    'addresses. Give the host by its name, or use backend="auto".',
}


def needed_by(policy: Policy) -> tuple[Feature, ...]:
    """A limit that is left unset has a default, which must hold too."""
    needs = _LIMITS
    if policy.allow_programs is not None:
        needs += ("mounts",)
    addresses = (literal(parse_rule(entry).host) for entry in policy.network)
    if any(address and not address.is_loopback for address in addresses):
        needs += ("addresses",)
    return needs


def require(needs: Iterable[Feature], lacks: Mapping[Feature, str], who: str = "it") -> None:
    for feature in needs:
        if feature in lacks:
            raise BackendUnavailableError(
                f"{who} cannot {_WHAT_IT_TAKES_TO[feature]}: {lacks[feature]}"
            )


def is_at_least(isolation: Isolation, least: Isolation | None) -> bool:
    return least is None or ISOLATION_STRENGTH[isolation] >= ISOLATION_STRENGTH[least]


def require_isolation(isolation: Isolation, least: Isolation | None) -> None:
    if not is_at_least(isolation, least):
        raise BackendUnavailableError(
            f"it gives {isolation!r}, and the policy's min_isolation is {least!r}. "
            "Use a host that can give that, or lower min_isolation."
        )
