"""What a call into a sandbox gives back."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict


class _Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True, ser_json_bytes="base64", val_json_bytes="base64", defer_build=True
    )


class ErrorInfo(_Frozen):
    """Why a call failed. `traceback` is empty where no exception was raised, as on a kill."""

    name: str
    message: str = ""
    traceback: str = ""


class Display(_Frozen):
    """A rich output, such as a plot. Text formats are UTF-8."""

    mime: str
    data: bytes

    def __repr__(self) -> str:
        return f"Display(mime={self.mime!r}, data=<{len(self.data)} bytes>)"


class OutputFile(_Frozen):
    """A file under /outputs that a call made or changed, and its copy on the host, if any."""

    path: str
    size: int
    host_path: Path | None = None


class OutputChunk(str):
    """A piece of live output: a string that also knows which stream it came from."""

    stream: Literal["stdout", "stderr"]

    @classmethod
    def _of(cls, stream: Literal["stdout", "stderr"], text: str) -> Self:
        chunk = cls(text)
        chunk.stream = stream
        return chunk


class Result(_Frozen):
    """The outcome of one call. Whatever the guest's code did is reported here, never raised."""

    status: str = "ok"
    stdout: str = ""
    stderr: str = ""
    value: str | None = None
    text: str = ""
    """All output in the order written, then, on a new line, the traceback or else the value."""
    error: ErrorInfo | None = None
    exit_code: int | None = 0
    duration: float = 0.0
    sandbox_id: str = ""
    scope: tuple[str, ...] = ()
    displays: list[Display] = []
    files: list[OutputFile] = []
    output_path: str | None = None
    state_lost: bool = False
    dropped_bytes: int = 0
    notes: list[str] = []
    """Sentences from the sandbox itself, such as why a file was not copied."""

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def render(
        self, max_tokens: int = 2000, *, model: str | Callable[[str], int] | None = None
    ) -> str:
        """What a model should read of this result, in at most `max_tokens` tokens."""
        from agent_sandbox._rendering.render import render  # tiktoken is slow to import

        return render(self, max_tokens, model=model)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        from agent_sandbox._rendering.notebook import mime_bundle

        return mime_bundle(self)
