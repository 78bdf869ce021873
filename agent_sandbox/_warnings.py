"""Warnings about this host, which are worth one line in the log and no more."""

import logging

logger = logging.getLogger("agent_sandbox")

_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        logger.warning("%s", " ".join(message.split()))


def past_warnings() -> list[str]:
    return sorted(_warned)
