"""Whatever takes a sandbox's options takes them from the one list."""

import inspect

import pytest

from agent_sandbox import Pool, Sandbox
from agent_sandbox._config.options import SandboxConfig, SandboxOptions

TAKERS = [Sandbox.__init__, Sandbox.load, Pool.acquire]


@pytest.mark.parametrize("function", TAKERS)
def test_each_option_is_in_the_signature_and_in_the_docstring(function):
    for name in SandboxOptions.__annotations__:
        assert name in inspect.signature(function).parameters
        assert f"{name}: " in function.__doc__


def test_the_defaults_that_a_signature_shows_are_the_real_ones():
    parameters = inspect.signature(Sandbox).parameters.values()
    shown = {parameter.name: parameter.default for parameter in parameters}
    assert SandboxConfig.of(**shown) == SandboxConfig.of()


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match=r"no option 'input'.*inputs"):
        Sandbox(input=[])
