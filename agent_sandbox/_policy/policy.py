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

from agent_sandbox._policy import installs
from agent_sandbox._policy.addresses import parse_ip
from agent_sandbox._policy.errors import FieldConflictError
from agent_sandbox._policy.network import canonical_host, parse_rule
from agent_sandbox._policy.secrets import Secret, Secrets

Isolation = Literal["shared-kernel", "userspace-kernel", "microvm"]
ISOLATION_STRENGTH: dict[Isolation, int] = {"shared-kernel": 0, "userspace-kernel": 1, "microvm": 2}

MIB = 1024 * 1024
_MAX_DISK_MB = 8 * 1024 * 1024
_DEFEATED_BY_ROOT = ("max_processes", "allow_programs")
_DEFAULT_DISK_IN_MEMORY_MB = 512
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]


def _checked_by(check: Callable[[str], object]) -> AfterValidator:
    """Return a validator that runs `check`, and keeps the entry as the user spelled it."""

    def validate(entry: str) -> str:
        check(entry)
        return entry

    return AfterValidator(validate)


def _exact_name(entry: str) -> str:
    name = canonical_host(entry)
    if name is None or parse_ip(name):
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
    return {
        name: {"hosts": list(secret.hosts), "header": secret.header}
        for name, secret in secrets.items()
    }


class Policy(BaseModel):
    """What one sandbox may use and reach. By default it reaches no host and installs nothing.

    A policy is immutable. A field that is left unset reads as its default, but is not the same as
    one set to that value: under a scope, it takes the scope's value. Equality and serialisation
    keep that difference.

    Attributes:
        timeout: Seconds that a call may run before it is interrupted, unless it has its own.
        cpus: The number of virtual processors, from 1 to 32.
        memory_mb: The guest's memory in MiB, at least 128. When it runs out, the largest process
            is killed.
        disk_mb: The total size of the writable folders in MiB. They take the host's disk as they
            are used.
        max_processes: How many processes and threads may exist at once, at least 4.
        max_output_bytes: How much of one call's output is kept. Beyond it, the middle is dropped.
        max_outputs_mb: How many MiB of output files are copied to the host.
        max_lifetime: Seconds from the guest's start until it is ended, counting time that it is
            paused or suspended. None means no limit.
        min_isolation: The weakest isolation that is accepted: "shared-kernel", "userspace-kernel"
            or "microvm". A backend that gives less is refused.
        network: What the guest may connect to, in entries such as "api.example.com",
            "*.example.com", "GET example.com/v1/" and "db.example.com:5432". "*" allows every
            public host, and never a private one.
        private_hosts: Exact names that may resolve to a private or loopback address. Each also
            needs an entry in `network`.
        bandwidth_kbps: Kilobits a second in each direction, shared by all of the guest's
            connections and its installs. `files` and forwards do not count. None means no limit.
        secrets: A `Secret` for each environment variable. The guest sees only a placeholder.
        allow_install: The packages that the guest may install, with their dependencies. Entries
            for pip and uv are like "requests", "httpx[http2]", "types-*" and "*". The others are
            like "npm:vite", "npm:@types/*" and "apt:*".
        allow_programs: The names or full paths of the only programs that the guest may run. None
            allows all. It does not restrict what code in an interpreter can do.
        allow_root: Whether the code may become the guest's root, by `sudo` or `user="root"`, and
            change the system's files. It cannot be combined with `max_processes` or
            `allow_programs`, which only the guest enforces.
        visible_inputs: Glob patterns for the names of the inputs that the sandbox sees.
        allow_tools: The names of the only host tools that the code may call. None allows all that
            it is given.
        max_tool_calls: How many calls of host tools the code may make in one call.
        tool_timeout: Seconds that one call of a host tool may take.

    Raises:
        pydantic.ValidationError: A field is unknown, or its value is invalid.

    **Under a scope**, policies combine from the outermost scope to the tool. A field that only one
    of them sets takes that value, so a scope that must forbid the network says `network=[]`. Where
    several set a field, it narrows:

    - A number takes the lowest, and `min_isolation` the strongest.
    - `network` and `allow_install` take what all allow. Two globs that merely overlap allow
      nothing.
    - `private_hosts`, `allow_programs` and `allow_tools` take the entries that all list.
    - `secrets` takes those with the same name, value and header in all, for the hosts that they
      share.
    - `visible_inputs` shows the inputs that match in every one.
    - If one sets `max_processes` or `allow_programs`, root is off, with a warning.

    **At the timeout**, the code is interrupted and that call's processes are killed. If it goes on,
    the interpreter is killed 2 seconds later, and at last the host ends the guest. Building an
    image never counts.

    **The disk** holds `/workspace`, `/outputs`, `/tmp` and `/dev/shm`. It is a sparse file in the
    cache, and its files do not count as memory. Forks, checkpoints and saves include it. Once the
    host has less than 2 GiB or a tenth of its disk free, whichever is smaller, a guest that writes
    16 MiB more is ended. On Firecracker the file system's records take about 3%, it holds one file
    for each 8 KiB, and deleting a file frees nothing on the host until the sandbox ends.

    **With root**, the whole file system is writable, and the changes go to the sandbox's own disk.
    The code still runs as `agent` until it asks for root, and may have 2,048 processes. The gate
    sees `user="root"` as `sudo bash -c COMMAND`. The guest's `sudo` asks for no password, keeps the
    environment, and takes `-u`, `-i`, `-s` and `NAME=VALUE`. Its command has no controlling
    terminal.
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
    disk_mb: int = Field(default=4096, ge=1, le=_MAX_DISK_MB, strict=True)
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
    allow_install: tuple[Annotated[str, _checked_by(installs.check_entry)], ...] = ()
    allow_programs: tuple[Annotated[str, _checked_by(_check_program)], ...] | None = None
    allow_root: bool = Field(default=False, strict=True)
    visible_inputs: tuple[str, ...] = ("*",)
    allow_tools: tuple[str, ...] | None = None
    max_tool_calls: int = Field(default=1000, ge=0, strict=True)
    tool_timeout: _Seconds = 60

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a policy from a TOML file whose keys are the policy's fields.

        The file is UTF-8, or UTF-16 with a byte-order mark, of up to 256 KiB. Its `version` is 1 if
        left out, and any other is refused. A secret has `hosts`, an optional `header`, and either
        `value` or `env`, the host's variable that is read now.

        Args:
            path: The file. A leading `~` is expanded.

        Returns:
            A policy in which only the file's keys are set.

        Raises:
            InvalidArgumentError: The file is not a valid policy, or a secret names an environment
                variable that is not set. The message gives each mistake's key and line.
            FileError: The file cannot be read.
        """
        from agent_sandbox._policy.files import read_policy

        return read_policy(cls, path)

    @model_validator(mode="after")
    def _limits_hold_against_root(self) -> Self:
        if self.allow_root and (name := limit_that_root_defeats(set_fields(self))):
            raise FieldConflictError(
                f"{name} cannot hold beside allow_root: only the guest enforces it, and the "
                "guest's root could lift it. Leave one of the two out.",
                field=name,
            )
        return self

    @model_serializer(mode="wrap")
    def _only_what_is_set(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = serialize(self)
        return {name: value for name, value in fields.items() if name in self.model_fields_set}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Policy)
            and self.model_fields_set == other.model_fields_set
            and self.__dict__ == other.__dict__
        )

    def __hash__(self) -> int:
        return hash(tuple(self.__dict__.values()))


def set_fields(policy: Policy) -> dict[str, Any]:
    """Return the fields that were set explicitly, with their values."""
    return {name: getattr(policy, name) for name in policy.model_fields_set}


def is_strong_enough(isolation: Isolation, minimum: Isolation | None) -> bool:
    return minimum is None or ISOLATION_STRENGTH[isolation] >= ISOLATION_STRENGTH[minimum]


def limit_that_root_defeats(fields: Mapping[str, object]) -> str | None:
    return next((name for name in _DEFEATED_BY_ROOT if fields.get(name) is not None), None)


def needs_real_disk(policy: Policy) -> bool:
    """Whether the policy names a disk that cannot fit in the memory that it names."""
    names_both = {"disk_mb", "memory_mb"} <= policy.model_fields_set
    return names_both and policy.disk_mb >= policy.memory_mb


def disk_in_memory_mb(policy: Policy) -> int:
    """Return the size of the writable folders on a backend that holds them in memory."""
    if "disk_mb" in policy.model_fields_set:
        return policy.disk_mb
    return min(_DEFAULT_DISK_IN_MEMORY_MB, policy.memory_mb // 2)
