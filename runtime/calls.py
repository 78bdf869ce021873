"""What `run_code` and `exec` have in common: how a call's end is reported."""

import errno
import signal
from dataclasses import dataclass

from agent_sandbox._protocol.frames import Kind, Note
from agent_sandbox._protocol.stream import Stream

from .files import ChangedOutputs
from .processes import Processes
from .transcripts import Transcript, Transcripts

_KILLED = 128 + signal.SIGKILL


@dataclass
class Outcome:
    exit_code: int | None = None
    value: str | None = None
    error: Note | None = None
    timed_out: bool = False
    died: bool = False
    state_lost: bool = False


def shell_status(code: int) -> int:
    """An exit code as a shell reports it: 128 plus the signal, for a process that was killed."""
    return 128 - code if code < 0 else code


def why_not_started(error: OSError) -> bytes:
    if error.errno == errno.EAGAIN:
        return b"cannot start: the sandbox's process limit is reached\n"
    return _encoded(f"{error.filename or 'cannot start'}: {error.strerror}\n")


class Reporter:
    def __init__(self, processes: Processes) -> None:
        self.transcripts = Transcripts(cap=0)
        self._processes = processes
        self._outputs = ChangedOutputs()

    def watch_new_mount(self) -> None:
        self._outputs = ChangedOutputs()

    def overlook_outputs(self) -> None:
        """What is there now is no call's doing."""
        self._outputs.since_last_time()

    def report(self, stream: Stream, outcome: Outcome, transcript: Transcript) -> None:
        texts = {"value": outcome.value} | (outcome.error or {})
        for field, text in texts.items():
            if text is not None:
                stream.write(Kind.BLOB, _encoded(text))
                stream.write_note({"text": field})
        if ending := texts.get("traceback") or outcome.value:
            transcript.add_ending(_encoded(ending))
        for batch in self._outputs.since_last_time():
            stream.write_note({"files": batch})
        memory_ran_out = outcome.exit_code != 0 and self._processes.memory_ran_out()
        ended = {
            "exit_code": outcome.exit_code,
            "timed_out": outcome.timed_out,
            "died": outcome.died,
            "state_lost": outcome.state_lost,
            "killed_for_memory": memory_ran_out and outcome.exit_code == _KILLED,
            "memory_ran_out": memory_ran_out,
            "output_path": self.transcripts.keep(transcript),
        }
        stream.write_note({"ended": ended})


def _encoded(text: object) -> bytes:
    return str(text).encode(errors="backslashreplace")
