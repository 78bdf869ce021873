"""Why a guest did not start, and the one policy on trying again."""

import errno
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from agent_sandbox._backends.base import Backend, Machine, MachineFailed
from agent_sandbox._cache.cache import DamagedEntryError
from agent_sandbox._client.deadlines import DeadlineMissed
from agent_sandbox._client.guest import Guest, GuestRefused
from agent_sandbox._errors import (
    RAISE_FILE_LIMIT,
    BackendUnavailableError,
    SandboxError,
    SandboxLostError,
    file_error,
)
from agent_sandbox._protocol.stream import ChannelBroken
from agent_sandbox._provision.tools import disk_full_error

T = TypeVar("T")

START_FAILURES = (
    MachineFailed,
    TimeoutError,
    SandboxLostError,
    GuestRefused,
    ChannelBroken,
    DeadlineMissed,
)


class BootFailed(BackendUnavailableError):
    """The backend had all that it needs, and still no guest came up."""

    def __init__(self, summary: str, log: str = "", *, is_transient: bool = False) -> None:
        super().__init__(f"{summary} It said: {log}" if log else summary)
        self.summary = summary
        self.is_transient = is_transient
        """Whether another guest may well start, as after a VMM that was merely killed."""


async def explain_start_failure(
    error: BaseException, machine: Machine, what: str, *, has_worked_before: bool = False
) -> SandboxError:
    """End the machine, and turn one of `START_FAILURES` into the error to raise.

    Only a step that has worked before, such as restoring a snapshot, is worth another try.
    """
    log = await machine.close_and_read_log()
    if isinstance(error, MachineFailed | GuestRefused | ChannelBroken):
        cause = str(error)
    elif isinstance(error, SandboxLostError):
        cause = error._reason or str(error)
    else:
        cause = "it did not answer in time"
    if disk_full := disk_full_error(f"{cause} {log}"):
        return disk_full
    if os.strerror(errno.EMFILE).lower() in f"{cause} {log}".lower():
        return file_error(
            errno.EMFILE, f"Cannot start a guest: too many open files. {RAISE_FILE_LIMIT}"
        )
    summary = f"{what} ({cause}). Run `agent-sandbox doctor`."
    # What the guest program itself refused, it would refuse again.
    is_transient = has_worked_before and not isinstance(error, GuestRefused)
    return BootFailed(summary, log, is_transient=is_transient)


async def close_on_failure(guest: Guest, set_up: Awaitable[None]) -> None:
    """Wait for a started guest's set-up. One of `START_FAILURES` is raised as its explanation."""
    try:
        await set_up
    except START_FAILURES as error:
        what = "a restored guest could not be set up"
        cause = await explain_start_failure(error, guest.machine, what, has_worked_before=True)
        await guest.close()
        raise cause from None
    except BaseException:
        await guest.close()
        raise


def cannot_start(backend: Backend, error: Exception) -> BackendUnavailableError:
    unavailable = BackendUnavailableError(f"{backend.title} cannot start: {error}")
    unavailable._reason = str(error)
    return unavailable


async def with_retries(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat an attempt after a passing fault. None of the user's code may have run in it."""
    retries = 0
    while True:
        try:
            return await attempt()
        except Exception as error:
            if retries >= _allowed_retries(error):
                raise
        retries += 1


def _allowed_retries(error: Exception) -> int:
    if isinstance(error, DamagedEntryError):
        # One repairs an image, and another the layer that it is made from.
        return 2
    if isinstance(error, BootFailed) and error.is_transient:
        return 1
    return 0
