"""Every public name has a docstring, which names each of its arguments."""

import inspect
import re

import pytest

from agent_sandbox import Sandbox
from agent_sandbox._sandbox.process_pipes import ProcessInput, ProcessOutput
from tests.compatibility import surface


def mentions(docstring, word):
    return re.search(rf"\b{word}\b", docstring) is not None


def faults_of(name, docstring, parameters):
    if not docstring:
        return [f"{name} has no docstring"]
    missing = [p["name"] for p in parameters if not mentions(docstring, p["name"])]
    return [f"{name} does not describe {', '.join(missing)}"] if missing else []


def faults_of_method(name, method):
    if inspect.iscoroutinefunction(method):
        blocking = "wait" if name.endswith(".await_") else name.rpartition(".")[2].removeprefix("a")
        is_twin = not name.endswith(f".{blocking}")
        if is_twin and mentions(method.__doc__ or "", blocking):
            return []
    return faults_of(name, method.__doc__, surface.parameters_of(method))


def faults_of_class(name, cls):
    """The constructor's arguments may be described by the class or by its `__init__`."""
    docstring = cls.__doc__
    if docstring and docstring.startswith(f"{cls.__name__}("):  # A dataclass makes this one up.
        docstring = None
    if docstring and inspect.isfunction(cls.__init__):
        docstring += cls.__init__.__doc__ or ""
    is_exported = cls in surface.exports().values()
    parameters = surface.describe_class(name, cls).get("parameters", []) if is_exported else []
    faults = faults_of(name, docstring, parameters)
    for base in filter(surface.is_ours, cls.__mro__):
        for member in vars(base):
            value = getattr(cls, member, None)
            if member.startswith("_"):
                continue
            if isinstance(value, property):
                faults += faults_of(f"{name}.{member}", value.__doc__, [])
            # A framework's method that we only wrap keeps the framework's docstring.
            elif inspect.isroutine(value) and surface.is_ours(inspect.unwrap(value)):
                faults += faults_of_method(f"{name}.{member}", value)
    return faults


@pytest.mark.guest
def test_every_public_name_has_a_docstring_with_its_arguments():
    parts = {
        "Sandbox.files": type(Sandbox().files),
        "Process.stdin": ProcessInput,
        "Process.stdout": ProcessOutput,
    }
    faults = []
    for name, value in (surface.exports() | parts).items():
        if inspect.isclass(value):
            faults += faults_of_class(name, value)
        else:
            faults += faults_of(name, value.__doc__, surface.parameters_of(value))
    assert not faults, "\n".join(faults)
