"""`save` and `load`. The code behind them is imported at first use: most programs have none."""

from collections.abc import Mapping
from typing import TypedDict

from agent_sandbox._audit.sinks import Audit
from agent_sandbox._config.arguments import StrPath
from agent_sandbox._config.inputs import Inputs
from agent_sandbox._gate import Gate
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Policy
from agent_sandbox._sandbox.session import Session


class LoadOptions(TypedDict, total=False):
    image: Image | None
    backend: str
    inputs: Inputs | None
    outputs: StrPath | None
    env: Mapping[str, str] | None
    gate: Gate | None
    audit: Audit | None


async def save(session: Session, path: StrPath) -> None:
    from agent_sandbox._sandbox import saving

    await saving.save(session, path)


async def load(
    path: StrPath, policy: Policy | None, files_only: bool, options: LoadOptions
) -> Session:
    from agent_sandbox._sandbox import loading

    return await loading.load(path, policy, files_only, options)
