"""What a call into a sandbox gives back."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field


class _Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True, ser_json_bytes="base64", val_json_bytes="base64", defer_build=True
    )


class ErrorInfo(_Frozen):
    """Why a call failed.

    Attributes:
        name: The exception's class name, or the sandbox's own name for the failure, such as
            `"Timeout"`.
        message: The exception's message, or the sandbox's explanation.
        traceback: The formatted traceback. It is empty if nothing was raised, as after a kill.
    """

    name: str
    message: str = ""
    traceback: str = ""


class Display(_Frozen):
    """A rich output, such as a plot or an HTML table.

    Attributes:
        mime: Its media type, such as `"image/png"`.
        data: Its content. Text formats are encoded as UTF-8.
    """

    mime: str
    data: bytes

    def __repr__(self) -> str:
        return f"Display(mime={self.mime!r}, data=<{len(self.data)} bytes>)"


class OutputFile(_Frozen):
    """A file under /outputs that a call created or changed.

    Attributes:
        path: Its path in the guest.
        size: Its size in bytes.
        host_path: The path of its copy on the host, or None if it was not copied.
    """

    path: str
    size: int
    host_path: Path | None = None


class ToolCall(_Frozen):
    """A call that the code made of one of the application's tools.

    Attributes:
        name: The tool's name.
        arguments: What the code passed, by name. Bytes are only counted, and the text is cut at
            about 16,000 characters.
        status: `"ok"`, `"error"`, `"denied"` or `"timeout"`.
        duration: How long the tool ran, in seconds.
    """

    name: str
    arguments: dict[str, Any] = {}
    status: str = "ok"
    duration: float = 0.0


class OutputChunk(str):
    """A piece of live output, as passed to `on_output`. It is a `str` with one more attribute.

    Attributes:
        stream: The stream that it was written to: `"stdout"` or `"stderr"`.
    """

    stream: Literal["stdout", "stderr"]

    @classmethod
    def _of(cls, stream: Literal["stdout", "stderr"], text: str) -> Self:
        chunk = cls(text)
        chunk.stream = stream
        return chunk


class Result(_Frozen):
    """The outcome of one call. A failure of the guest's code is reported here, never raised.

    A Result is a frozen pydantic model, and survives a round trip through JSON.

    The order in `text` is exact within each stream, and across both for Python's own writes. Other
    programs' stdout and stderr are two pipes, so writes that are close in time may swap.

    In Jupyter a result shows up to 20,000 characters of its text, and its plots, tables, error and
    files. The guest's HTML is cut down to text, tables, lists and emphasis, and its SVG is shown as
    an image, so neither runs script or loads anything.

    Attributes:
        status: `"ok"`, `"error"`, `"timeout"`, `"out_of_memory"`, `"denied"` or `"lost"`. Later
            releases may add more.
        stdout: What the code wrote to standard output.
        stderr: What the code wrote to standard error.
        value: The `repr` of the last expression, or None if there is none.
        text: All output in the order it was written, and then, on a new line, the traceback or
            else the value.
        error: Why the call failed, or None. A command that merely exits non-zero has no error.
        exit_code: The exit code. It is 1 after an uncaught exception, 128 plus the signal's number
            after a kill, and None if the code never finished.
        duration: How long the call took, in seconds.
        sandbox_id: The id of the sandbox that ran the call.
        scope: The keys of the call's scopes, followed by the names of its agents.
        displays: The plots and other rich outputs.
        files: The files under /outputs that the call created or changed.
        output_path: A file in the guest that holds the call's text, or None under 200 bytes.
        state_lost: Whether variables were lost, during this call or since the previous one. In a
            tool, also whether the sandbox is not in the state that the conversation records.
        dropped_bytes: How much output exceeded the policy's `max_output_bytes`. The start and the
            end of the output are kept.
        notes: Messages from the sandbox itself, such as why a file was not copied.
        checkpoint: The id of the state after this call, where a tool keeps the sandbox in a store.
        tool_calls: The code's calls of the application's tools, in the order that they began.
        raw_stdout: The bytes of standard output if they are not UTF-8, and otherwise None.
    """

    status: str = "ok"
    stdout: str = ""
    stderr: str = ""
    value: str | None = None
    text: str = ""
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
    checkpoint: str | None = None
    tool_calls: list[ToolCall] = []
    raw_stdout: bytes | None = Field(default=None, repr=False)

    @property
    def stdout_bytes(self) -> bytes:
        """Exactly what was written to standard output, but for any `dropped_bytes`."""
        return self.stdout.encode() if self.raw_stdout is None else self.raw_stdout

    @property
    def ok(self) -> bool:
        """Whether `status` is `"ok"`."""
        return self.status == "ok"

    def render(
        self, max_tokens: int = 2000, *, model: str | Callable[[str], int] | None = None
    ) -> str:
        """Format this result for a model to read, within a budget of tokens.

        Terminal escapes are removed, repeated lines are folded, and long parts lose their middle.
        The status and the error take priority over the output.

        Args:
            max_tokens: The budget, which includes all markers. It must be at least 16.
            model: How tokens are counted, as for `count_tokens`.

        Returns:
            A text of at most `max_tokens` tokens.

        Raises:
            InvalidArgumentError: `max_tokens` is not an integer of at least 16, or `model` is
                invalid.

        The parts are served in this order: the status, the exception, the notice of lost state, the
        first 20 `notes`, a hint, the number of displays, the first 10 files, the value, the
        traceback's frames, and the output. Two thirds of the output's share go to its tail. A cut
        falls between lines where that costs little. Otherwise the marker touches the line that it
        cut, so that half a number does not pass for a whole one. A cut never splits a character,
        and steps around accents, flags and joined emoji of up to 16 code points.

        Lines that report an error take up to half of the output's share: causes before summaries,
        and one of each kind before any repeat. In a log whose lines are all alike, the few that
        differ are kept too. Only English words are recognised. Output of more than 262,144
        characters or 10,000 lines is searched for all of those words in that many characters at
        each end, and in between only for `error:`, `Error:`, `ERROR` and `FAILED`. Each search
        stops after 300 lines. JSON is cut as text if it has more than 500,000 items, or lines that
        report errors.

        A line, or a block of up to 8, is folded from three copies in a row, where that saves 80
        characters. Lines that differ in a timestamp, lines of more than 4,096 characters, and
        displays that move the cursor up are not folded. Only the two ends of a huge output are
        folded, so a flood of one warning can show as two counts around a marker.
        """
        # This is imported late to keep it out of the package's import time.
        from agent_sandbox._rendering.render import render

        return render(self, max_tokens, model=model)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        from agent_sandbox._rendering.notebook import mime_bundle

        return mime_bundle(self)
