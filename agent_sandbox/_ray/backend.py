"""The Ray backend. Ray is slow to import, so it is imported on a worker thread, when needed."""

from importlib.util import find_spec

from agent_sandbox._backends.base import Backend, Launcher
from agent_sandbox._backends.capabilities import LIMITS, Capabilities, Capability
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Isolation

_STAYS_ON_ITS_NODE = "only the channel of a guest on a node reaches us. Use Firecracker or gVisor."


class Ray(Backend):
    name = "ray"
    title = "Ray"
    isolation = None
    capabilities = Capabilities.of(
        *LIMITS,
        Capability.MOUNTS,
        Capability.ADDRESSES,
        Capability.SHARED_DISK,
        Capability.REAL_DISK,
        Capability.ROOT,
        reasons={Capability.SNAPSHOTS: _STAYS_ON_ITS_NODE, Capability.PAUSE: _STAYS_ON_ITS_NODE},
    )

    def check_host(self) -> None:
        if find_spec("ray") is None:
            raise BackendUnavailableError(
                "it is not installed. Install agent-microvm with its `ray` extra."
            )

    def provision(self) -> str:
        self.check_host()
        from agent_sandbox._ray import cluster

        return f"a cluster whose nodes number {len(cluster.nodes())}"

    def prepare(self, image: Image, min_isolation: Isolation | None = None) -> Launcher:
        from agent_sandbox._ray.machine import RayLauncher
        from agent_sandbox._ray.uploads import image_upload

        return RayLauncher(image, image_upload(image), min_isolation)


BACKEND = Ray()
