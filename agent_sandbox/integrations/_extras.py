"""Says how to get a framework that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This integration needs the {extra!r} extra of agent-microvm: {error}. "
            f"In a checkout, run `pip install '.[{extra}]'`.",
            name=error.name,
        ) from error
