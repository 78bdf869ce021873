"""What a sandbox may use and reach."""

from agent_sandbox._policy.policy import (
    ISOLATION_STRENGTH,
    MIB,
    Isolation,
    Policy,
    disk_in_memory_mb,
    is_strong_enough,
    limit_that_root_defeats,
    needs_real_disk,
    set_fields,
)
from agent_sandbox._policy.secrets import Secret

__all__ = [
    "ISOLATION_STRENGTH",
    "MIB",
    "Isolation",
    "Policy",
    "Secret",
    "disk_in_memory_mb",
    "is_strong_enough",
    "limit_that_root_defeats",
    "needs_real_disk",
    "set_fields",
]
