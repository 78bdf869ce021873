"""Finds the sandbox that an agent inherits from. It runs on the core."""

import weakref

from agent_sandbox._agents.loans import Loan
from agent_sandbox._agents.runs import Caller, Run
from agent_sandbox._bridge import after_fork

_runs: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()
after_fork(_runs.clear)


def note_use(run: Run, loan: Loan) -> None:
    _runs[run.id] = run
    run.latest_loan = loan


def latest_loan(caller: Caller) -> Loan | None:
    """That of the agent which handed off to the caller, or else of its nearest ancestor."""
    runs = [caller.run, *map(_runs.get, reversed(caller.run_ids[:-1]))]
    for run in runs:
        loan = None if run is None else run.latest_loan
        if isinstance(loan, Loan) and (run is not caller.run or loan.agent != caller.path[-1]):
            return loan
    return None


def top_agent_before(caller: Caller) -> str | None:
    """The name of the agent that started the caller, or that had the conversation before it."""
    if len(caller.path) > 1:
        return caller.path[0]
    return caller.history.marks[-1].agent if caller.history.marks else None
