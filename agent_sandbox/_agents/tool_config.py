"""The checked options of a tool or a slot, and the digest that stands for them in a key."""

import dataclasses
import hashlib
import json
import time
from pathlib import Path
from typing import Any, Self, get_args

from agent_sandbox._agents import tool_stores
from agent_sandbox._agents.additions import Additions
from agent_sandbox._agents.options import SlotOptions, sandbox_options, with_defaults
from agent_sandbox._agents.routing import Per
from agent_sandbox._config.arguments import callback, of_type
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._policy import Policy
from agent_sandbox._pool.pool import Pool, default_pool
from agent_sandbox._sandbox.sandbox import Sandbox


class ToolConfig:
    def __init__(self, name: str, policy: Policy | None, options: SlotOptions) -> None:
        given = with_defaults(options)
        self.name = name
        self.own_sandbox = checked_sandbox(given["sandbox"])
        passed_on = sandbox_options(options)
        if self.own_sandbox is not None:
            # One description serves all agents, so by default their sandboxes are alike.
            own = self.own_sandbox._session.config
            policy = own.policy if policy is None else policy
            passed_on["image"] = passed_on.get("image") or own.image
            passed_on.setdefault("backend", own.backend)
        self.sandbox = SandboxConfig.of(policy, **passed_on)
        self.additions = Additions.of(self.sandbox, callback("on_output", given["on_output"]))
        self.inherits = of_type("inherit", given["inherit"], bool)
        self.per = given["per"]
        if self.per not in get_args(Per):
            raise InvalidArgumentError(f"per must be 'agent', 'call' or 'scope', not {self.per!r}.")
        if self.per != "agent" and self.inherits:
            raise InvalidArgumentError("inherit=True needs per='agent'.")
        if self.per == "call" and self.own_sandbox is not None:
            raise InvalidArgumentError("A tool with per='call' takes no `sandbox`.")
        self._pool = given["pool"]
        if self._pool is not None:
            of_type("pool", self._pool, Pool)
        self.digest = config_digest(self.sandbox)
        self.made_at = time.monotonic()
        if self.sandbox.store is not None:
            tool_stores.add(self, self.sandbox.store)

    @property
    def pool(self) -> Pool:
        return self._pool or default_pool()

    def __deepcopy__(self, _: object) -> Self:
        # Frameworks copy agents together with their tools, and a pool cannot be copied.
        return self


def checked_sandbox(given: Sandbox | None) -> Sandbox | None:
    return None if given is None else of_type("sandbox", given, Sandbox)


def config_digest(config: SandboxConfig) -> str:
    """Equal for equal options in any process, so a tool that is made again finds its sandboxes.

    Nothing is derived from a secret's value, which a dump of a policy leaves out.
    """
    described: dict[str, object] = {
        "policy": config.policy.model_dump(),
        "image": config.image,
        "backend": config.backend,
        "inputs": config.inputs,
        "outputs": config.outputs,
    }
    # A tool's functions may be made anew for each request, so only their names count.
    additions: dict[str, object] = {
        "env": config.env,
        "setup": config.setup,
        "tools": sorted(config.tools),
        "workspace": config.workspace,
    }
    described |= {name: value for name, value in additions.items() if value}
    text = json.dumps(described, sort_keys=True, default=_to_json)
    return hashlib.sha256(text.encode()).hexdigest()


def _to_json(value: Any) -> object:
    if isinstance(value, bytes):
        return {"sha256": hashlib.sha256(value).hexdigest()}
    if isinstance(value, Path):
        return {"path": str(value)}
    # An image and its origin are dataclasses.
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
