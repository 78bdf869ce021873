"""Gathers the facts that routing needs, and keeps track of who holds a sandbox."""

from agent_sandbox._agents.routing import AgentFacts, CallFacts, Problem, SandboxKey, route
from agent_sandbox._agents.runs import Caller, new_id
from agent_sandbox._agents.scope import ScopeEntry
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._warnings import warn_once

_PROBLEMS: dict[Problem, str] = {
    "no scope": "A tool with per='scope' was called outside any scope()",
    "unknown agent": "A sandbox tool cannot tell which agent called it",
}


def key_for(tool: ToolConfig, caller: Caller, entry: ScopeEntry | None) -> SandboxKey:
    """Route the call, and note the choice where it bears on later calls."""
    key, problem = route(_facts(tool, caller, entry))
    if problem is not None:
        warn_once(
            f"{_PROBLEMS[problem]}, so each such call gets a fresh sandbox. To keep state, "
            "make the tool with per='scope' and run the agent inside `with scope():`."
        )
    for each in entry.outwards() if entry else ():
        each.has_sandboxes = True
    agent_run = caller.run
    if agent_run is not None:
        if key.kind == "run":
            agent_run.agents.add(caller.path[-1])
        elif key.kind == "conversation" and entry is not None:
            entry.conversation_runs[caller.path[-1]] = agent_run
    return key


def key_of_top_agent(tool: ToolConfig, caller: Caller, entry: ScopeEntry | None) -> SandboxKey:
    """For one whose run is not at hand. Only a conversation's or a thread's key is then right."""
    agent = AgentFacts(caller.path[-1], run_id="", thread=caller.thread)
    return route(_facts(tool, caller, entry)._replace(agent=agent)).key


def holder_is_gone(key: SandboxKey, caller: Caller, entry: ScopeEntry | None) -> bool:
    """The run or the scope may have ended while the call was waiting or running."""
    if key.kind == "call":
        return True
    if key.kind == "run" and caller.run is not None and caller.run.has_ended:
        return True
    return entry is not None and entry.has_ended()


def _facts(tool: ToolConfig, caller: Caller, entry: ScopeEntry | None) -> CallFacts:
    return CallFacts(
        call_id=new_id(),
        tool=tool.digest,
        per=tool.per,
        scope=entry.path if entry else (),
        scope_has_ended=entry is not None and entry.has_ended(),
        agent=_agent_facts(caller, entry),
        is_unknown=caller.is_unknown,
    )


def _agent_facts(caller: Caller, entry: ScopeEntry | None) -> AgentFacts | None:
    agent_run = caller.run
    if agent_run is None:
        return None
    name = caller.path[-1]
    holder = entry.conversation_runs.get(name, agent_run) if entry else agent_run
    return AgentFacts(
        name=name,
        run_id=agent_run.id,
        thread=caller.thread,
        is_top=agent_run.is_top,
        run_has_ended=agent_run.has_ended,
        has_run_sandbox=name in agent_run.agents,
        conversation_is_taken=holder is not agent_run and holder.is_active,
    )
