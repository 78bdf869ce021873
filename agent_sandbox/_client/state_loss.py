"""The one notice of lost state: who has yet to be told, and the words that they read."""

from agent_sandbox._errors import SandboxLostError

NEXT_CALL_IS_FRESH = "The next call starts a fresh sandbox, without this one's variables or files."


def describe_loss(reason: str) -> str:
    return f"The sandbox was lost because {reason}."


def files_only_notice(reason: str, *, has_root: bool) -> str:
    system = " So are the changes that root made to the system, such as apt's." if has_root else ""
    return (
        "The sandbox's files are here as they were, but its variables, imports and running "
        f"processes are gone, because {reason.rstrip('.')}.{system}"
    )


def lost_error(reason: str) -> SandboxLostError:
    """For the operation that was under way when the guest was lost, if it returns no Result."""
    error = SandboxLostError(f"{describe_loss(reason)} {NEXT_CALL_IS_FRESH}")
    error._reason = reason
    return error


class StateLoss:
    """Holds why a sandbox is not in the state that was expected, until someone is told."""

    def __init__(self) -> None:
        self.next_call = NEXT_CALL_IS_FRESH
        """What a result that reports a loss says of the call after it."""
        self._pending: str | None = None
        self._notice: str | None = None
        self._reported_guest: object = None
        self._lost_changes: str | None = None
        """Only `changes()` reports this, since the application may never see a tool's results."""

    @property
    def pending(self) -> str | None:
        """Why all of its variables and files are gone, if they are."""
        return self._pending

    @property
    def pending_notice(self) -> str | None:
        return self._notice

    def record(self, reason: str | None, guest: object = None) -> None:
        """Note a loss, unless the call during which `guest` was lost has already reported it."""
        self._lost_changes = reason or self._lost_changes
        if reason is not None and (guest is None or guest is not self._reported_guest):
            self._pending = reason
            self._notice = (
                f"This call ran in a fresh sandbox. The one before ended because {reason}, "
                "and its variables and files are gone."
            )

    def set_notice(self, notice: str | None) -> None:
        """Replace what is pending. This is for a state that is only in part as expected."""
        self._pending = None
        self._notice = notice
        self._lost_changes = None

    def copy_from(self, other: "StateLoss") -> None:
        self._pending = other._pending
        self._notice = other._notice

    def mark_reported(self, guest: object) -> None:
        self._reported_guest = guest

    def take_notice(self) -> str | None:
        """The words for the first Result after a loss."""
        notice = self._notice
        self._forget_notice()
        return notice

    def refuse_changes(self) -> None:
        """Raise once after each loss, or lost work would pass for none."""
        reason = self._lost_changes
        if reason is not None:
            self._lost_changes = None
            raise SandboxLostError(
                f"{describe_loss(reason)} Its changes are gone, and it has started again from the "
                "host's folder. Call `changes()` again for what has changed since."
            )

    def refuse_to_save(self) -> None:
        """Raise if a loss is pending, or an empty sandbox would replace a good save."""
        reason = self._pending
        if reason is not None:
            self._forget_notice()
            raise SandboxLostError(
                f"Nothing was saved: the sandbox was lost because {reason}. It is now a fresh one."
            )

    def _forget_notice(self) -> None:
        self._pending = None
        self._notice = None
