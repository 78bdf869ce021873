"""The `Policy` model."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from agent_sandbox._policy.addresses import literal
from agent_sandbox._policy.network import canonical_host, parse_rule
from agent_sandbox._policy.packages import parse_package
from agent_sandbox._policy.secrets import Secret, Secrets

Isolation = Literal["shared-kernel", "userspace-kernel", "microvm"]
ISOLATION_STRENGTH: dict[Isolation, int] = {"shared-kernel": 0, "userspace-kernel": 1, "microvm": 2}

MIB = 1024 * 1024
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]


def _checked_by(check: Callable[[str], object]) -> AfterValidator:
    def validate(entry: str) -> str:
        check(entry)
        return entry

    return AfterValidator(validate)


def _exact_name(entry: str) -> str:
    if (name := canonical_host(entry)) is None or literal(name):
        raise ValueError(
            f"{entry!r} is not an exact name, like 'db.internal'. It takes no '*' and no port, "
            "and an address needs only its entry in `network`"
        )
    return name


def _check_program(entry: str) -> None:
    if not re.fullmatch(r"(/[^\0/]+)+|[^\0\s/*]+", entry):
        raise ValueError(f"{entry!r} is not a program. Write its name, as 'git', or its full path")


def _secrets(given: object) -> Secrets:
    if not isinstance(given, Mapping) or not all(isinstance(s, Secret) for s in given.values()):
        raise ValueError(
            "must map the name of each variable to Secret(value, hosts=[...]). "
            "A policy that was serialised has lost their values"
        )
    if not all(isinstance(n, str) and re.fullmatch(r"[A-Za-z_]\w*", n, re.ASCII) for n in given):
        raise ValueError("each name must be that of an environment variable, like 'API_KEY'")
    return given if isinstance(given, Secrets) else Secrets(given)


def _without_values(secrets: Mapping[str, Secret]) -> dict[str, dict[str, object]]:
    return {name: {"hosts": list(s.hosts), "header": s.header} for name, s in secrets.items()}


class Policy(BaseModel):
    """What one sandbox may use and reach. Immutable; an unknown field is an error.

    A field that is left unset reads as its default, yet differs from one set to that value:
    under a scope it takes the scope's value. Equality and serialisation keep that difference.
    """

    # Errors do not quote their input, which may be a credential in the wrong place.
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        hide_input_in_errors=True,
        arbitrary_types_allowed=True,
    )

    timeout: _Seconds = 60
    cpus: int = Field(default=1, ge=1, le=32, strict=True)
    memory_mb: int = Field(default=1024, ge=128, strict=True)
    disk_mb: int = Field(default=512, ge=1, strict=True)
    max_processes: int = Field(default=256, ge=4, strict=True)
    max_output_bytes: int = Field(default=16 * MIB, ge=16, strict=True)
    max_outputs_mb: int = Field(default=512, ge=0, strict=True)
    max_lifetime: _Seconds | None = None
    min_isolation: Isolation | None = None
    network: tuple[Annotated[str, _checked_by(parse_rule)], ...] = ()
    private_hosts: tuple[Annotated[str, AfterValidator(_exact_name)], ...] = ()
    bandwidth_kbps: Annotated[float, Field(ge=1, allow_inf_nan=False, strict=True)] | None = None
    secrets: Annotated[
        Mapping[str, Secret],
        PlainValidator(_secrets, json_schema_input_type=dict[str, Any]),
        PlainSerializer(_without_values),
    ] = Field(default_factory=Secrets)
    allow_install: tuple[Annotated[str, _checked_by(parse_package)], ...] = ()
    allow_programs: tuple[Annotated[str, _checked_by(_check_program)], ...] | None = None
    visible_inputs: tuple[str, ...] = ("*",)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML file whose keys are these fields. A mistake is named by its key and line."""
        from agent_sandbox._policy.files import read_policy

        return read_policy(cls, path)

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


def set_fields(policy: Policy) -> dict[str, Any]:
    return {name: getattr(policy, name) for name in policy.model_fields_set}


def effective_disk_mb(policy: Policy) -> int:
    """The size of the writable folders: left unset, it shrinks to half of the memory."""
    if "disk_mb" in policy.model_fields_set:
        return policy.disk_mb
    return min(policy.disk_mb, policy.memory_mb // 2)
