"""`sandbox=`: the application's own sandbox, in the place of one from a pool. On the core."""

from collections.abc import Mapping
from functools import partial

from agent_sandbox._agents.narrowing import LIMITS_ON_TOOLS, RULES, EffectivePolicy
from agent_sandbox._bridge import after_fork
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._policy import Policy, is_strong_enough, limit_that_root_defeats, set_fields
from agent_sandbox._pool.lease import Lease
from agent_sandbox._pool.request import LeaseRequest
from agent_sandbox._sandbox.session import Session
from agent_sandbox._templates.selection import disk_mb_on

_APPLIED_TO_EACH_CALL = ("timeout", *LIMITS_ON_TOOLS)
_CHECKED_APART = ("visible_inputs", "min_isolation")

_leases: dict[Session, Lease] = {}
after_fork(_leases.clear)


def lease_of(session: Session) -> Lease:
    """No pool knows of this lease, so none suspends or closes the sandbox."""
    session.check_open()
    if session not in _leases:
        _leases[session] = Lease(session, LeaseRequest(session, session.config), lambda *_: None)
        _leases[session].is_detached = True
        session.on_close(partial(_leases.pop, session))
    return _leases[session]


async def policy_for_call(session: Session, wanted: EffectivePolicy) -> Policy:
    """Raises if the scopes or the tool ask for a limit that the sandbox does not have."""
    own = session.config.policy
    if own.allow_root and (name := limit_that_root_defeats(set_fields(wanted.policy))):
        raise _too_wide(name)
    for_call = {}
    for name, value in set_fields(wanted.policy).items():
        in_force = (
            disk_mb_on(session.config.backend, own) if name == "disk_mb" else getattr(own, name)
        )
        narrowed = RULES[name](in_force, value)
        if name in _APPLIED_TO_EACH_CALL:
            for_call[name] = narrowed
        elif name not in _CHECKED_APART and _comparable(narrowed) != _comparable(in_force):
            raise _too_wide(name)
    if not all(map(wanted.shows, session.inputs.versions)):
        raise _too_wide("visible_inputs")
    if (isolation := wanted.policy.min_isolation) is not None:
        await session.guest()
        if not is_strong_enough(session.lifecycle.isolation, isolation):
            raise _too_wide("min_isolation")
    return own.model_copy(update=for_call)


def _comparable(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: set(secret.hosts) for name, secret in value.items()}
    return set(value) if isinstance(value, tuple) else value


def _too_wide(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The policy of the tool or the scope has a narrower {name} than the given `sandbox`, "
        "which cannot be changed. Make the Sandbox with that policy."
    )
