"""A Context that an earlier release stored during an approval imports an event from this module."""

from agent_sandbox.integrations._llamaindex.approvals import _NeverSent

__all__ = ["_NeverSent"]
