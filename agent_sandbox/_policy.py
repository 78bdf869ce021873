"""What a sandbox may use."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

Isolation = Literal["shared-kernel", "userspace-kernel", "microvm"]
ISOLATION_STRENGTH: dict[Isolation, int] = {"shared-kernel": 0, "userspace-kernel": 1, "microvm": 2}

MIB = 1024 * 1024
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]


class Policy(BaseModel):
    """Limits for one sandbox. Immutable; an unknown field is an error.

    A field that is left unset reads as its default, yet differs from one set to that value:
    under a scope it takes the scope's value. Equality and serialisation keep that difference.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    timeout: _Seconds = 60
    cpus: int = Field(default=1, ge=1, le=32, strict=True)
    memory_mb: int = Field(default=1024, ge=128, strict=True)
    disk_mb: int = Field(default=512, ge=1, strict=True)
    max_processes: int = Field(default=256, ge=4, strict=True)
    max_output_bytes: int = Field(default=16 * MIB, ge=16, strict=True)
    max_outputs_mb: int = Field(default=512, ge=0, strict=True)
    max_lifetime: _Seconds | None = None
    min_isolation: Isolation | None = None
    visible_inputs: tuple[str, ...] = ("*",)

    @model_validator(mode="after")
    def _disk_fits_in_memory(self) -> Self:
        if {"disk_mb", "memory_mb"} <= self.model_fields_set and self.disk_mb >= self.memory_mb:
            raise ValueError(
                f"disk_mb={self.disk_mb} does not fit in memory_mb={self.memory_mb}: the writable "
                "folders are held in memory. Raise memory_mb, or leave disk_mb unset."
            )
        return self

    @model_serializer(mode="wrap")
    def _only_what_is_set(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: v for name, v in serialize(self).items() if name in self.model_fields_set}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Policy)
            and self.model_fields_set == other.model_fields_set
            and self.__dict__ == other.__dict__
        )

    def __hash__(self) -> int:
        return hash(tuple(self.__dict__.values()))


def effective_disk_mb(policy: Policy) -> int:
    """The size of the writable folders: left unset, it shrinks to half of the memory."""
    if "disk_mb" in policy.model_fields_set:
        return policy.disk_mb
    return min(policy.disk_mb, policy.memory_mb // 2)
