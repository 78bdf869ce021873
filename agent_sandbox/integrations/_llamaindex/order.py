"""Makes the calls of one message run in the message's order. An agent starts them side by side."""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress

from workflows import Context
from workflows.events import Event

from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox.integrations._sharing import shares_sandbox

_FIRST_POLL_SECONDS = 0.1
_MAX_POLL_SECONDS = 5


class Poller:
    """Lets a step sleep without holding one of its few workers. It wakes by running again."""

    def __init__(self, never_sent: type[Event]) -> None:
        self._never_sent = never_sent
        self._polls: Counter[str] = Counter()
        self._id = os.urandom(8).hex()

    async def sleep(self, ctx: Context, name: str) -> None:
        """Each sleep under one name is longer than the last."""
        polls = self._polls[name]
        with suppress(TimeoutError):
            await ctx.wait_for_event(
                self._never_sent,
                waiter_id=f"{name}-{self._id}-{polls}",
                # A restored run tries the step again only if its waiter has requirements.
                requirements={"name": name},
                timeout=min(_FIRST_POLL_SECONDS * (polls + 1), _MAX_POLL_SECONDS),
            )
        self._polls[name] += 1


class CallOrder:
    """The steps that carry out the calls of an agent's latest message.

    Attributes:
        unfinished: For each step that has begun and has no result yet, the name of its tool.
            They are in the message's order, because the steps begin in it.
    """

    def __init__(self, poller: Poller) -> None:
        self.unfinished: dict[str, str] = {}
        self._poller = poller
        self._attempts: dict[str, Future[None]] = {}
        self._has_new_message = False

    def start_message(self) -> None:
        self._has_new_message = True
        self.unfinished = {}

    def restore(self, stored: object) -> None:
        """Put first the steps that had begun when the Context was stored."""
        if isinstance(stored, list) and not self._has_new_message:
            pairs = [pair for pair in stored if isinstance(pair, list) and len(pair) == 2]
            self.unfinished = {str(step): str(tool) for step, tool in pairs} | self.unfinished

    def to_json(self) -> list[list[str]]:
        return [[step, tool] for step, tool in self.unfinished.items()]

    def enter(self, step: str, tool: str) -> None:
        self.unfinished.setdefault(step, tool)
        attempt: Future[None] = Future()
        # A running future cannot be cancelled by a waiter that gives up.
        attempt.set_running_or_notify_cancel()
        self._attempts[step] = attempt

    def finish(self, step: str) -> None:
        self.unfinished.pop(step, None)

    def leave(self, step: str) -> None:
        """The step has finished, or has been suspended."""
        attempt = self._attempts.pop(step, None)
        if attempt is not None:
            attempt.set_result(None)

    async def wait_for_earlier(
        self, ctx: Context, step: str, tool: ToolConfig, save: Callable[[], Awaitable[None]]
    ) -> None:
        """Return once each earlier call for the tool's sandbox has finished. This may suspend."""
        while (earlier := self._first_before(step, tool)) is not None:
            attempt = self._attempts.get(earlier)
            if attempt is not None:
                await asyncio.wrap_future(attempt)
            else:
                # That one waits for a person, and will need a free worker when they answer.
                await save()
                await self._poller.sleep(ctx, f"{step}-after-{earlier}")

    def attempt_before(self, step: str, tool: ToolConfig) -> Future[None] | None:
        """That of the first earlier call for the tool's sandbox, unless the call is suspended."""
        return self._attempts.get(self._first_before(step, tool) or "")

    def _first_before(self, step: str, tool: ToolConfig) -> str | None:
        steps = dict(self.unfinished)
        if step not in steps:
            return None
        for other, name in steps.items():
            if other == step:
                break
            if shares_sandbox(tool, name):
                return other
        return None
