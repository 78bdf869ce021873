"""No operation costs more because other conversations exist, or once did.

The cost is the number of lines that run in the pool and the scopes. No guest is started.
"""

import gc
import sys
from contextlib import AsyncExitStack

import pytest

from agent_sandbox import Policy, Pool, scope
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.lease_requests import lease_request
from agent_sandbox._agents.runs import APPLICATION, Caller, Run
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._bridge import run
from agent_sandbox._pool.leases import close_group
from agent_sandbox._pool.losses import LossTable

SETTINGS = {"policy": Policy(timeout=5), "inputs": {"a": b""}, "outputs": "unused"}


def lines_run_by(operation):
    """Counts on this thread and on the core loop's."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_globals["__name__"].startswith(
            ("agent_sandbox._agents", "agent_sandbox._pool")
        ):
            return None
        count += event == "line"
        return trace

    async def trace_the_core(function):
        sys.settrace(function)

    gc.collect()
    earlier = sys.gettrace()
    run(trace_the_core(trace))
    sys.settrace(trace)
    try:
        operation()
    finally:
        sys.settrace(earlier)
        run(trace_the_core(None))
    return count


async def lose(session):
    session.state_loss.record("it was lost")


class Service:
    """Has conversations with open leases, and others whose sandboxes were lost."""

    def __init__(self, pool, prefix):
        self.tool = ToolConfig("run_code", None, {"pool": pool})
        self.prefix = prefix
        self.leases = AsyncExitStack()
        self.users = 0

    def add_users(self, count):
        for _ in range(count):
            self.users += 1
            with scope(self.prefix), scope(f"lost-{self.users}", **SETTINGS):
                run(CallContext(self.tool, APPLICATION).perform(lose))
            with scope(self.prefix), scope(f"open-{self.users}", **SETTINGS):
                self.open_lease(APPLICATION)

    def open_lease(self, caller):
        context = CallContext(self.tool, caller)
        request = lease_request(
            self.tool, caller, context.entry, context._route(), context._policy(None), None
        )
        run(self.leases.enter_async_context(self.tool.pool._leases.borrow(request)))

    def close_a_scope(self):
        with scope(self.prefix):
            scope(f"open-{self.users}").close()
            scope(f"lost-{self.users}").close()

    def leave_a_keyless_scope(self):
        with scope():
            self.open_lease(APPLICATION)

    def open_a_lease(self):
        with scope(self.prefix), scope(f"new-{self.users}", **SETTINGS):
            self.open_lease(APPLICATION)

    def end_a_run(self):
        agent_run = Run("tests", nested=False)
        self.open_lease(Caller(agent_run, ("agent",)))
        run(close_group(agent_run.group))


@pytest.mark.parametrize(
    "operation", ["close_a_scope", "leave_a_keyless_scope", "open_a_lease", "end_a_run"]
)
def test_the_cost_does_not_grow_with_the_number_of_conversations(operation, key):
    costs = []
    with Pool(warm=0, max_live=10_000) as pool:
        service = Service(pool, key)
        for more_users in (2, 200):
            service.add_users(more_users)
            costs.append(lines_run_by(getattr(service, operation)))
        run(service.leases.aclose())
    scope(key).close()
    # Visiting each of the 200 would take at least a line for each.
    assert 0 < costs[1] < costs[0] + 100


def test_the_table_of_losses_is_bounded_and_so_is_its_index():
    table = LossTable(2)
    for number in range(100):
        table.put(number, "gone", (("all",), ("own", str(number))))
    assert len(table._index._members) == 3
    assert [table.pop(number) for number in (97, 98, 98)] == [None, "gone", None]
    table.forget_group(("all",))
    assert table.pop(99) is None and not table._index._members
