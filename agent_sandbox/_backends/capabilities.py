"""What not every backend can do, and the one place where a missing capability is refused."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._policy import Isolation, Policy, is_strong_enough, needs_real_disk
from agent_sandbox._policy.addresses import parse_ip
from agent_sandbox._policy.network import parse_rule


class Capability(StrEnum):
    SNAPSHOTS = "snapshots"
    PAUSE = "pause"
    MOUNTS = "mounts"
    """The guest program is the guest's root, and can mount."""
    ADDRESSES = "addresses"
    """The guest's loopback can take any address, to stand in for a host."""
    SHARED_DISK = "shared_disk"
    """The writable folders share one size, instead of each having a part of it."""
    REAL_DISK = "real_disk"
    """The writable folders are on the host's disk, and not in the guest's memory."""
    ROOT = "root"
    CPU_LIMIT = "cpus"
    MEMORY_LIMIT = "memory_mb"
    DISK_LIMIT = "disk_mb"
    PROCESS_LIMIT = "max_processes"


LIMITS = (
    Capability.CPU_LIMIT,
    Capability.MEMORY_LIMIT,
    Capability.DISK_LIMIT,
    Capability.PROCESS_LIMIT,
)
_NEEDED_TO = {
    Capability.SNAPSHOTS: "fork, save or load a sandbox",
    Capability.PAUSE: "pause a sandbox",
    Capability.MOUNTS: "enforce the policy's allow_programs",
    Capability.ADDRESSES: "allow a bare IP address in the policy's network",
    Capability.SHARED_DISK: "give the writable folders one size",
    Capability.REAL_DISK: "give a disk_mb that is not below memory_mb",
    Capability.ROOT: "honour the policy's allow_root",
    **{limit: f"enforce the policy's {limit}" for limit in LIMITS},
}


@dataclass(frozen=True)
class Capabilities:
    """What a backend declares that it can do. Whatever it does not declare is refused."""

    supported: frozenset[Capability]
    reasons: Mapping[Capability, str] = field(default_factory=dict)
    """Why a capability is missing, and the remedy."""

    @classmethod
    def of(
        cls, *supported: Capability, reasons: Mapping[Capability, str] | None = None
    ) -> "Capabilities":
        return cls(frozenset(supported), reasons or {})

    def __contains__(self, capability: Capability) -> bool:
        return capability in self.supported

    def without(self, reasons: Mapping[Capability, str]) -> "Capabilities":
        return Capabilities(self.supported.difference(reasons), {**self.reasons, **reasons})

    def require(self, needed: Iterable[Capability], backend_title: str = "it") -> None:
        for capability in needed:
            if capability not in self.supported:
                reason = self.reasons.get(capability, "use another backend.")
                raise BackendUnavailableError(
                    f"{backend_title} cannot {_NEEDED_TO[capability]}: {reason}"
                )


# Why a backend whose guest is an ordinary user's process cannot do these.
UNPRIVILEGED_REASONS: Mapping[Capability, str] = {
    Capability.SNAPSHOTS: "it has no snapshots. Use Firecracker or gVisor, on Linux.",
    Capability.PAUSE: "it cannot stop a guest and go on later. Use Firecracker or gVisor.",
    Capability.MOUNTS: "its guest has no privileges, so nothing can hide a program. Use "
    "Firecracker or gVisor, or leave allow_programs unset.",
    Capability.REAL_DISK: "it holds the writable folders in memory. Raise memory_mb, leave "
    "disk_mb unset, or use Firecracker or gVisor.",
    Capability.ROOT: "its guest has no privileges. Use Firecracker or gVisor.",
    Capability.ADDRESSES: "its guest has no privileges, and can stand in only for names and for "
    "127.x addresses. Give the host by its name, or use Firecracker or gVisor.",
}


def needed_by(policy: Policy) -> tuple[Capability, ...]:
    """A limit that is left unset has a default, which must be enforced too."""
    needed: list[Capability] = [*LIMITS]
    if policy.allow_programs is not None:
        needed.append(Capability.MOUNTS)
    if needs_real_disk(policy):
        needed.append(Capability.REAL_DISK)
    if policy.allow_root:
        needed.append(Capability.ROOT)
    addresses = (parse_ip(parse_rule(entry).host) for entry in policy.network)
    if any(address and not address.is_loopback for address in addresses):
        needed.append(Capability.ADDRESSES)
    return tuple(needed)


def require_isolation(isolation: Isolation, minimum: Isolation | None) -> None:
    if not is_strong_enough(isolation, minimum):
        raise BackendUnavailableError(
            f"it gives {isolation!r}, and the policy's min_isolation is {minimum!r}. "
            "Use a host that can give that, or lower min_isolation."
        )
