"""The comparison of two interfaces finds each kind of breaking change, and allows additions."""

from typing import TypedDict, Unpack

import pytest
import typer

from tests.compatibility.surface import breaking_changes, describe_command, describe_exports


def changes(old, new):
    return breaking_changes(describe_exports({"f": old}), describe_exports({"f": new}))


def released(a, b=1, *, c=None): ...


async def made_async(a, b=1, *, c=None): ...


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        (lambda a, b=1: None, "f: c is gone"),
        (lambda a, x=0, b=1, *, c=None: None, "f: b moved"),
        (lambda a, *, b=1, c=None: None, "f: b became KEYWORD_ONLY"),
        (lambda a, /, b=1, *, c=None: None, "f: a became POSITIONAL_ONLY"),
        (lambda a, b=2, *, c=None: None, "f: the default of b changed from 1 to 2"),
        (lambda a, b=1, *, c: None, "f: the default of c changed from None to <required>"),
        (lambda a, b=1, *, c=None, d: None, "f: d is new and required"),
        (made_async, "f changed from function to async function"),
    ],
)
def test_a_changed_signature_is_found(new, problem):
    assert changes(released, new) == [problem]


def test_a_signature_may_grow():
    assert changes(released, lambda a=0, b=1, c=None, *more, d=2, **rest: None) == []


def test_the_keys_of_unpacked_options_are_arguments():
    class Options(TypedDict, total=False):
        image: str
        gate: str

    def unpacked(**options: Unpack[Options]): ...

    assert changes(unpacked, lambda *, image=None, gate=None: None) == []
    assert changes(unpacked, lambda *, image=None: None) == ["f: gate is gone"]


def test_a_lost_member_or_base_is_found():
    class Old(ValueError):
        reason: str

        def close(self): ...

    class New(Exception):
        close = None

    assert changes(Old, New) == [
        "f is no longer a ValueError",
        "f.reason is gone",
        "f.close changed from function to attribute",
    ]


def test_a_lost_flag_is_found():
    def describe(function):
        app = typer.Typer(add_completion=False)
        app.command()(function)
        return describe_command("tool", typer.main.get_command(app))

    def old(file: str, limit: int = 1): ...

    def new(file: str, maximum: int = 1): ...

    assert breaking_changes(describe(old), describe(new)) == ["tool: --limit VALUE is gone"]
