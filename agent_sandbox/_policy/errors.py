"""Errors that say which setting is wrong, so that a policy file's reader can find its line."""

from typing import Literal

from agent_sandbox._errors import InvalidArgumentError

SecretArgument = Literal["value", "hosts", "header"]


class InvalidSecretError(InvalidArgumentError):
    """One of `Secret`'s arguments is invalid, and `argument` says which."""

    def __init__(self, message: str, argument: SecretArgument = "value") -> None:
        super().__init__(message)
        self.argument = argument


class FieldConflictError(ValueError):
    """Fields of a policy contradict each other, and `field` is the one to report."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field
