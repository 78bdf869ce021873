"""Refuses an engine that adds the host's folders or devices to every container."""

import json
import tempfile

from agent_sandbox._backends.container.engine import CONFINEMENT_OPTIONS, Engine
from agent_sandbox._cache.cache import section
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._provision.tools import ToolFailed, run_tool

_OUR_MOUNT = "/inputs"


def refuse_default_mounts(engine: Engine, image: str) -> None:
    """No option turns them off, and only the engine knows which of its many files it reads."""
    if not engine.has_default_mounts:
        return
    try:
        added = _added_to_a_container(engine, image)
    except ToolFailed as error:
        raise BackendUnavailableError(
            f"{engine.title} cannot create a container: {error}. Mend the engine."
        ) from None
    if added:
        raise BackendUnavailableError(
            f"{engine.title} adds {', '.join(added)} to every container, where the code could use "
            "it. Remove `volumes`, `mounts` and `devices` from its containers.conf, or start this "
            "program with CONTAINERS_CONF=/dev/null."
        )


def _added_to_a_container(engine: Engine, image: str) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="container-", dir=section("scratch")) as folder:
        # A guest has volumes too, and some releases leave the default ones out if any is given.
        volume = f"--volume={folder}:{_OUR_MOUNT}:ro"
        options = (*CONFINEMENT_OPTIONS, *engine.run_options, volume, "--entrypoint=/bin/bash")
        container = engine.call("create", *options, image).strip()
        try:
            (described,) = json.loads(engine.call("container", "inspect", container))
        finally:
            run_tool(*engine.remove_command(container))
    mounts = [m["Source"] for m in described["Mounts"] if m["Destination"] != _OUR_MOUNT]
    devices = [device["PathOnHost"] for device in described["HostConfig"]["Devices"] or ()]
    return mounts + devices
