import pytest

from agent_sandbox import Image, Policy, Sandbox


@pytest.fixture(scope="module")
def shared(small):
    """One sandbox for a module's tests that do it no harm, since emulated starts are slow."""
    with Sandbox(**small) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def notebook(backend):
    """A sandbox of the default image, shared by a module."""
    with Sandbox(Policy(memory_mb=512, timeout=300), image=Image(), backend=backend) as sandbox:
        yield sandbox
