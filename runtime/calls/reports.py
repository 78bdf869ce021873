"""Reports how a call ended, in the same way for code and for commands."""

import errno
import signal
from typing import NamedTuple

from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import (
    MAX_BLOB_BYTES,
    MAX_EXIT_CODE,
    CallEnded,
    CallText,
    Done,
    ReportOutputsAgain,
    Request,
    TextField,
)
from agent_sandbox._protocol.stream import Stream

from ..drivers.messages import Error
from ..files.listings import ChangedOutputs, NewDocuments
from ..processes import Processes
from .transcripts import Transcript, Transcripts

# These are the exit codes that a shell gives.
CANNOT_EXECUTE = 126
NOT_FOUND = 127
_KILLED = 128 + signal.SIGKILL


class Outcome(NamedTuple):
    exit_code: int | None = None
    value: str | None = None
    error: Error | None = None
    timed_out: bool = False
    died: bool = False


def shell_status(code: int) -> int:
    """An exit code as a shell reports it: 128 plus the signal, for a process that was killed."""
    return 128 - code if code < 0 else code


def why_not_started(error: OSError) -> bytes:
    if error.errno == errno.EAGAIN:
        return b"cannot start: the sandbox's process limit is reached\n"
    return _encode(f"{error.filename or 'cannot start'}: {error.strerror}\n")


class Reporter:
    def __init__(self, processes: Processes) -> None:
        self.transcripts = Transcripts(max_bytes=0)
        self._processes = processes
        self._outputs = ChangedOutputs()
        self._documents = NewDocuments()

    def ignore_existing_outputs(self) -> None:
        """Keep the next call from reporting the files that are in /outputs now."""
        self._outputs.take_changes()

    def ignore_output(self, path: str) -> None:
        """Keep the next call from reporting this file, unless it changes again."""
        self._outputs.mark_reported(path)

    def forget_reports(self) -> None:
        """After a restore, the streams that they name are numbered anew."""
        self._outputs.forget_reports()

    async def report_outputs_again(self, stream: Stream, request: ReportOutputsAgain) -> None:
        self._outputs.put_back(request.streams)
        stream.write_reply(request, Done())

    def report(
        self,
        stream: Stream,
        request: Request[CallEnded],
        outcome: Outcome,
        transcript: Transcript,
        *,
        state_lost: bool = False,
        lists_files: bool = True,
    ) -> None:
        error = outcome.error or Error()
        _send_text(stream, "value", outcome.value)
        _send_text(stream, "name", error.get("name"))
        _send_text(stream, "message", error.get("message"))
        _send_text(stream, "traceback", error.get("traceback"))
        last_text = error.get("traceback") or outcome.value
        if last_text:
            transcript.add_on_new_line(_encode(last_text))
        for batch in self._outputs.take_changes(stream.id) if lists_files else ():
            stream.write_message(batch)
        exit_code = outcome.exit_code
        if exit_code is not None and not 0 <= exit_code <= MAX_EXIT_CODE:
            exit_code = 1  # A driver can report any number, but the host ends a guest that does.
        memory_ran_out = self._processes.memory_ran_out()
        documents = self._documents.made_since(transcript.began_ns) if lists_files else []
        ended = CallEnded(
            exit_code=exit_code,
            timed_out=outcome.timed_out,
            died=outcome.died,
            state_lost=state_lost,
            killed_for_memory=memory_ran_out and exit_code == _KILLED,
            memory_ran_out=memory_ran_out,
            documents=documents or None,
            output_path=self.transcripts.save(transcript),
        )
        stream.write_reply(request, ended)


def _send_text(stream: Stream, field: TextField, text: str | None) -> None:
    if text is not None:
        stream.write(Kind.BLOB, _encode(text)[:MAX_BLOB_BYTES])
        stream.write_message(CallText(field=field))


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
