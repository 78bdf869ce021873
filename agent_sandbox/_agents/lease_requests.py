"""What a call asks of the pool and of a timeline, from its tool, its caller and its scopes."""

from dataclasses import replace
from typing import TYPE_CHECKING

from agent_sandbox._agents.history import History
from agent_sandbox._agents.narrowing import EffectivePolicy, without_secret_values
from agent_sandbox._agents.routing import SandboxKey
from agent_sandbox._agents.runs import Caller
from agent_sandbox._agents.scope import ScopeEntry
from agent_sandbox._agents.timeline import Access
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._config.arguments import environment
from agent_sandbox._config.inputs import without
from agent_sandbox._policy import Policy, needs_real_disk
from agent_sandbox._pool.request import LeaseRequest
from agent_sandbox._store.store import Store
from agent_sandbox._templates.selection import has_real_disk
from agent_sandbox._warnings import warn_once

if TYPE_CHECKING:
    from agent_sandbox._agents.stored_scopes import Settings


def lease_request(
    tool: ToolConfig,
    caller: Caller,
    entry: ScopeEntry | None,
    key: SandboxKey,
    policy: EffectivePolicy,
    stored: "Settings | None",
) -> LeaseRequest:
    own = tool.sandbox
    env = own.env | entry.additions.env if entry else own.env
    inputs = own.inputs
    outputs = own.outputs
    if stored is not None:
        inputs = {name: inputs[name] for name in inputs if name not in stored.stored_inputs}
    if (scopes := stored or entry) is not None:
        inputs = without(inputs, scopes.removed) | scopes.inputs
        # The tool's folder is common to all users, so it never stands in for a lost one.
        if scopes.outputs is not None or scopes.outputs_are_lost:
            outputs = scopes.outputs
    # The tool asks the gate itself, because only the tool can pause for approval.
    config = replace(
        own,
        policy=_fitted(policy.policy, own.backend),
        inputs=policy.visible_inputs(inputs),
        outputs=outputs,
        gate=None,
        store=store_of(tool, entry),
        env=environment(env, policy.policy) if env else {},
        # These come with each call, so that the pool keeps no request's functions.
        setup=(),
        tools={},
    )
    # A key holds nothing of a secret's value, yet tools whose values differ must not share.
    secrets = own.policy.secrets
    request = LeaseRequest(
        key=(key, secrets, config.store and config.store.location),
        config=config,
        policy=without_secret_values(policy),
        loss_key=(key.loss_key(), secrets),
        outlives_groups=not key.is_held_by_scope,
        # To a model, a tool of the same name in a later turn is the same tool.
        family=(key.scope, key.kind, key.holder, tool.name),
        role=(key.loss_key(), caller.path[-1:], tool.name) if secrets else None,
        made_at=tool.made_at,
    )
    agent_run = caller.run
    if agent_run is not None:
        request.holder = agent_run
        request.generation = agent_run.invocation_id
        request.loss_reason = agent_run.loss_reason
        agent_run.loss_reason = None
        if key.kind == "run":
            request.groups = (agent_run.group,)
    if entry is not None:
        request.generation = entry.id
        request.groups += entry.groups
        request.keep_alive = entry.records
    return request


def _fitted(policy: Policy, backend: str) -> Policy:
    """A disk that is held in memory has to shrink when another policy narrows the memory."""
    if needs_real_disk(policy) and not has_real_disk(backend):
        warn_once("disk_mb is cut to half of memory_mb, since this backend holds files in memory.")
        return policy.model_copy(update={"disk_mb": policy.memory_mb // 2})
    return policy


def access_for(
    tool: ToolConfig,
    caller: Caller,
    key: SandboxKey,
    policy: EffectivePolicy,
    turn: str,
    summary: str | None,
    gives_result: bool,
) -> Access:
    agent_run = caller.run
    agent = caller.path[-1] if caller.path else ""
    history = caller.history
    if key.kind == "call":
        history = History()
    elif key.kind == "scope":
        # Agents share this sandbox, and no one's history shows the others' calls.
        is_top = agent_run is not None and agent_run.is_top
        history = replace(history, source=f"{agent}/{history.source}") if is_top else History()
        agent = ""
    invocation = agent_run.invocation_id if agent_run else None
    return Access(
        history, agent, tool.name, tool.digest, turn, invocation, policy, summary, gives_result
    )


def store_of(tool: ToolConfig, entry: ScopeEntry | None) -> Store | None:
    return (entry.store if entry else None) or tool.sandbox.store
