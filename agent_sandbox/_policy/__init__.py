"""What a sandbox may use and reach."""

from agent_sandbox._policy.policy import (
    ISOLATION_STRENGTH,
    MIB,
    Isolation,
    Policy,
    effective_disk_mb,
    is_strong_enough,
    set_fields,
)
from agent_sandbox._policy.secrets import Secret

__all__ = [
    "ISOLATION_STRENGTH",
    "MIB",
    "Isolation",
    "Policy",
    "Secret",
    "effective_disk_mb",
    "is_strong_enough",
    "set_fields",
]
