"""Which sandbox each key of a pool has, and why its last one is gone. Runs on the core."""

import time
from collections.abc import Hashable
from dataclasses import replace

from agent_sandbox._bridge import after_fork
from agent_sandbox._pool.index import GroupIndex
from agent_sandbox._pool.lease import Lease
from agent_sandbox._pool.losses import LossTable
from agent_sandbox._pool.request import Group, LeaseRequest
from agent_sandbox._templates.template import CACHE_DELETED

_MAX_LOSSES = 100_000

_losses = LossTable(_MAX_LOSSES)
after_fork(_losses.clear)


def forget_losses(group: Group) -> None:
    """In every pool."""
    _losses.forget_group(group)


class KeyTable:
    def __init__(self) -> None:
        self._id = object()
        self._by_key: dict[Hashable, Lease] = {}
        self._by_family: GroupIndex[Lease] = GroupIndex()

    def __contains__(self, lease: Lease) -> bool:
        return self._by_key.get(lease.request.key) is lease

    def add(self, lease: Lease) -> None:
        """Give a new sandbox its request's key. It will report the loss of the one before."""
        lease.session.state_loss.record(self._take_loss_reason(lease.request))
        self._by_key[lease.request.key] = lease

    def remove(self, lease: Lease, loss_reason: str | None) -> None:
        if lease not in self:
            return
        request = lease.request
        del self._by_key[request.key]
        self._by_family.remove(lease, lease.generations)
        if loss_reason and request.loss_key is not None:
            for key in (request.loss_key, *lease.roles):
                _losses.put((self._id, key), loss_reason, request.groups)

    def find(self, request: LeaseRequest) -> Lease | None:
        """A sandbox that no longer suits its key is closed, once it has no borrower."""
        lease = self._by_key.get(request.key) or self._take_over(request)
        if lease is None:
            return None
        if lease.request.policy != request.policy:
            reason = "its policy was changed"
        elif lease.session.inputs.were_deleted:
            reason = CACHE_DELETED
        else:
            return lease
        self.remove(lease, reason)
        if not lease.borrowers:
            lease.close(reason)
        return None

    def note_use(self, lease: Lease, request: LeaseRequest) -> None:
        lease.request = request
        if request.role is not None:
            lease.roles.add(request.role)
        if request.family is not None:
            if request.family not in lease.generations:
                self._by_family.add(lease, [request.family])
            lease.generations[request.family] = request.generation

    def _take_over(self, request: LeaseRequest) -> Lease | None:
        """Give the request's key to the sandbox of the tool that its own tool replaces."""
        candidates = [
            lease
            for lease in self._of_other_generations(request)
            if request.role in lease.roles and lease.keyed_at < request.made_at
        ]
        if len(candidates) != 1:
            return None
        (lease,) = candidates
        earlier = lease.request
        del self._by_key[earlier.key]
        reason = "it was passed on to a newer tool with other secrets"
        _losses.put((self._id, earlier.loss_key), reason, earlier.groups)
        _losses.pop((self._id, request.loss_key))
        lease.request = replace(earlier, key=request.key, loss_key=request.loss_key)
        lease.keyed_at = time.monotonic()
        self._by_key[request.key] = lease
        return lease

    def _take_loss_reason(self, request: LeaseRequest) -> str | None:
        recorded_for_role = _losses.pop((self._id, request.role))
        recorded = _losses.pop((self._id, request.loss_key)) or recorded_for_role
        if recorded is not None:
            return recorded
        if self._of_other_generations(request):
            return "the tool's policy, image or inputs were changed"
        return request.loss_reason

    def _of_other_generations(self, request: LeaseRequest) -> list[Lease]:
        family = self._by_family.members(request.family)
        return [each for each in family if each.generations[request.family] != request.generation]
