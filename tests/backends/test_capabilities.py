"""What a backend declares must agree with the classes that it and its machine inherit from."""

from pkgutil import resolve_name

import pytest

from agent_sandbox import BackendUnavailableError
from agent_sandbox._backends.base import Pausable, SnapshotBackend, Snapshottable
from agent_sandbox._backends.capabilities import Capabilities, Capability
from agent_sandbox._backends.registry import backend_named, backend_names

# A backend makes a machine only once it has its programs and an image, so the classes are listed.
MACHINES = {
    "firecracker": "agent_sandbox._backends.firecracker.machine:FirecrackerMachine",
    "gvisor": "agent_sandbox._backends.gvisor.backend:GVisorMachine",
    "bubblewrap": "agent_sandbox._backends.bubblewrap.backend:BubblewrapMachine",
    "container": "agent_sandbox._backends.container.backend:ContainerMachine",
    "ray": "agent_sandbox._ray.machine:RayMachine",
    "kubernetes": "agent_sandbox._backends.kubernetes.machine:PodMachine",
}


@pytest.mark.parametrize("name", backend_names())
def test_a_backend_declares_exactly_what_it_implements(name):
    backend = backend_named(name)
    machine_class = resolve_name(MACHINES[name])
    has_snapshots = Capability.SNAPSHOTS in backend.capabilities
    assert backend.name == name
    assert isinstance(backend, SnapshotBackend) == has_snapshots
    assert issubclass(machine_class, Snapshottable) == has_snapshots
    assert issubclass(machine_class, Pausable) == (Capability.PAUSE in backend.capabilities)
    assert not machine_class.__abstractmethods__


@pytest.mark.parametrize("name", backend_names())
def test_a_backend_gives_a_reason_for_each_capability_that_it_lacks(name):
    capabilities = backend_named(name).capabilities
    assert set(capabilities.reasons) == set(Capability) - capabilities.supported


@pytest.mark.parametrize("capability", Capability)
def test_whatever_is_not_declared_is_refused(capability):
    Capabilities.of(capability).require([capability])
    with pytest.raises(BackendUnavailableError, match=r"^New cannot .*: use another backend"):
        Capabilities.of().require([capability], "New")
