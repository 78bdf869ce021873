"""One guest as a pod, from its creation to its removal."""

import asyncio
import errno
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._backends.base import Launcher, Machine, MachineFailed, Resources
from agent_sandbox._backends.kubernetes import confinement, starting
from agent_sandbox._backends.kubernetes.api import ApiError, shared_api
from agent_sandbox._backends.kubernetes.cleanup import Owner, owner_for
from agent_sandbox._backends.kubernetes.connection import Connection
from agent_sandbox._backends.kubernetes.inputs import InputSender
from agent_sandbox._backends.kubernetes.link_stream import LinkStream
from agent_sandbox._backends.kubernetes.pod_spec import PodSpec
from agent_sandbox._backends.kubernetes.pods import Pod, choose_pod
from agent_sandbox._backends.kubernetes.resources import NETWORK_POLICIES, Json
from agent_sandbox._backends.kubernetes.settings import Settings
from agent_sandbox._backends.outages import Outages
from agent_sandbox._bridge import first_of, in_background, run_to_completion
from agent_sandbox._errors import BackendUnavailableError, ImageError, file_error
from agent_sandbox._policy import Isolation
from agent_sandbox._protocol.byte_stream import ByteStream
from agent_sandbox._protocol.pod_link import LinkReady
from agent_sandbox._supervisor.client import Exit

logger = logging.getLogger("agent_sandbox")

_ISOLATION_BY_KERNEL: dict[str, Isolation] = {"gvisor": "userspace-kernel", "kata": "microvm"}
_INPUT_STALL_SECONDS = 60
_DELETE_RETRY_SECONDS = 5


@dataclass
class PodLauncher(Launcher):
    settings: Settings
    tag: str
    may_claim: bool
    preload = None

    def machine(self, resources: Resources) -> Machine:
        return PodMachine(PodSpec(self.settings, self.tag, resources), may_claim=self.may_claim)


class PodProcess:
    """A pod as a `GuestProcess`. It has exited once the cluster has been told to remove it."""

    def __init__(self, pod: Pod, owner: Owner) -> None:
        self.exited: asyncio.Future[Exit] = asyncio.get_running_loop().create_future()
        self.on_memory_pressure: Callable[[], object] = lambda: None
        self._pod = pod
        self._owner = owner
        self._connection: Connection | None = None
        self._tasks = [in_background(pod.keep_alive())]
        self._is_ending = False
        owner.add_pod()

    def connect(self, connection: Connection) -> None:
        self._connection = connection
        self._tasks.append(in_background(self._end_with(connection)))

    def kill(self) -> None:
        self._end(Exit())

    async def _end_with(self, connection: Connection) -> None:
        try:
            outcome = await connection.run()
        except Exception as error:
            outcome = Exit(reason=f"its connection failed with {error!r}")
        self._end(outcome)

    def _end(self, outcome: Exit) -> None:
        if not self._is_ending:
            self._is_ending = True
            for task in self._tasks:
                task.cancel()
            in_background(self._remove(outcome))

    async def _remove(self, outcome: Exit) -> None:
        """Only the first try is waited for, so that an outage does not hold up the caller."""
        try:
            is_removed = await self._try_to_delete()
        finally:
            self.exited.set_result(outcome)
        for _ in range(int(self._pod.settings.lease_seconds / _DELETE_RETRY_SECONDS)):
            if is_removed:
                break
            await asyncio.sleep(_DELETE_RETRY_SECONDS)
            is_removed = await self._try_to_delete()
        if is_removed:
            self._owner.remove_pod()
        else:
            logger.warning("Cannot delete %s. It ends by itself with its lease.", self._pod.path)

    async def _try_to_delete(self) -> bool:
        force = self._connection is not None and self._connection.is_out_of_reach
        try:
            await self._pod.delete(force=force)
        except ApiError:
            return False
        return True


class PodMachine(Machine):
    process: PodProcess
    outages: Outages

    def __init__(self, spec: PodSpec, *, may_claim: bool) -> None:
        super().__init__(spec.resources)
        self._spec = spec
        self._may_claim = may_claim
        self._api = shared_api(spec.settings.kubeconfig, spec.settings.context)
        self._stream = LinkStream(spec.settings.lease_seconds)
        self._inputs = InputSender(self._stream, self.folder)
        self._sending_inputs = asyncio.Lock()
        self.outages = Outages(spec.settings.lease_seconds)

    async def place(self) -> None:
        try:
            self.pod = await choose_pod(self._api, self._spec, may_claim=self._may_claim)
            owner = owner_for(self._api, self._spec.settings)
            self.process = PodProcess(self.pod, owner)
            # A deletion that overtook the creation would leave the pod behind.
            await run_to_completion(self.pod.create(owner.id))
            running = await starting.wait_until_running(self.pod)
            await self._require_confinement(running)
        except ApiError as error:
            raise starting.explain(error) from None
        self.isolation = self._accept(await self._connect())

    async def start(self, snapshot: Path | None) -> ByteStream:
        return self._stream

    async def attach_inputs(self, folder: Path) -> None:
        """A change that stopped halfway would leave stale inputs, so the guest is ended then."""
        try:
            async with self._sending_inputs:
                problem = await self.while_alive(self._send_inputs(folder))
        except (MachineFailed, TimeoutError):
            problem = "the pod has stopped answering"
        except BaseException:
            self.process.kill()
            raise
        if problem is not None:
            await self.close()
            raise file_error(errno.EIO, f"Cannot copy the inputs to the sandbox: {problem!r}.")

    async def _send_inputs(self, folder: Path) -> str | None:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(_INPUT_STALL_SECONDS) as timer:
            with self.outages.postponing(timer):
                return await self._inputs.send(
                    folder, lambda: timer.reschedule(loop.time() + _INPUT_STALL_SECONDS)
                )

    async def _require_confinement(self, pod: Json) -> None:
        confinement.require_confinement(pod["spec"], self._spec.as_json())
        confinement.require_one_network(pod["metadata"].get("annotations", {}))
        namespace = self._spec.settings.namespace
        policies = await self._api.request("GET", NETWORK_POLICIES.path(namespace))
        confinement.require_no_traffic(policies["items"], pod["metadata"].get("labels", {}))

    async def _connect(self) -> LinkReady:
        connection = Connection(self.pod, self._stream, self.outages)
        self.process.connect(connection)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._spec.settings.wait_seconds):
                await first_of(self._stream.ready, self.process.exited)
        if self._stream.ready.done():
            return self._stream.ready.result()
        state = "its pod runs"
        if self.process.exited.done():
            state = self.process.exited.result().reason or "it ran out of memory"
        raise MachineFailed(f"{state}, and {connection.last_failure}")

    def _accept(self, ready: LinkReady) -> Isolation:
        if ready.tag != self._spec.tag:
            raise BackendUnavailableError(
                f"{self._spec.reference} was built for another Image or release. Push what "
                "`agent-sandbox kubernetes image` writes, under the name that it prints."
            )
        if ready.reachable is not None:
            raise BackendUnavailableError(
                f"its pod has a network of its own: it reached {ready.reachable!r}. Use a network "
                "plugin that enforces network policies, also between a pod and its node."
            )
        if ready.problem is not None:
            raise ImageError(
                f"The image does not start in {self.resources.memory_mb} MiB: {ready.problem!r}. "
                "Check its `packages` and `preload`, or raise memory_mb."
            )
        if self._spec.settings.runtime_class is None:
            # Whatever kernel a plain pod sees, the other pods of its node may see it too.
            return "shared-kernel"
        return _ISOLATION_BY_KERNEL.get(ready.kernel, "shared-kernel")
