"""Every exception that the library raises. What a guest's code does is a Result instead.

SandboxError
├── InvalidArgumentError      ValueError
├── BackendUnavailableError   RuntimeError
├── ImageError                RuntimeError
├── SandboxClosedError        RuntimeError
├── SandboxLostError          ConnectionError
├── SandboxTimeoutError       TimeoutError
├── DeniedError               PermissionError
├── ConflictError             RuntimeError
├── ToolError                 RuntimeError
└── FileError                 OSError, or the subclass that fits its errno
"""

import errno
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

if sys.platform != "win32":
    import resource

RAISE_FILE_LIMIT = (
    "Raise the limit on open files with `ulimit -n 4096`, systemd's `LimitNOFILE=4096` or "
    "Docker's `--ulimit nofile=4096`."
)
_MAX_NAMED = 10
_CHECK_THE_PATH = "Check the path and its permissions."


class SandboxError(Exception):
    """The root of this library's exceptions."""

    # Where the message adds a preamble or advice to the bare cause, this holds the cause.
    _reason: str | None = None


class InvalidArgumentError(SandboxError, ValueError):
    """The application passed something that cannot work."""


class BackendUnavailableError(SandboxError, RuntimeError):
    """This host cannot run the backend, or any backend that `auto` may choose."""


class ImageError(SandboxError, RuntimeError):
    """The image cannot be built, or does not start."""


class SandboxClosedError(SandboxError, RuntimeError):
    """The sandbox, or the pool, was used after it was closed."""


class SandboxLostError(SandboxError, ConnectionError):
    """The guest died or misbehaved during an operation that returns no Result."""


class SandboxTimeoutError(SandboxError, TimeoutError):
    """A wait ran out: for a background process to end, or for a full pool to free a sandbox."""


class DeniedError(SandboxError, PermissionError):
    """The gate refused an operation that returns no Result."""


class ConflictError(SandboxError, RuntimeError):
    """Files that the sandbox has changed have changed on the host too, so nothing was applied.

    Attributes:
        paths: Those files, relative to the workspace.
    """

    def __init__(self, message: str, paths: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.paths = list(paths)


def conflict_error(paths: Sequence[str]) -> ConflictError:
    message = (
        f"Nothing was applied, as these have changed on the host too: {some_of(paths)}. "
        "Undo the change on one side, or make both equal, and call `changes()` again."
    )
    return ConflictError(message, paths)


class ToolError(SandboxError, RuntimeError):
    """Raise this in a host tool, and the code gets a `ToolError` with only its message.

    In the code, every failure of a host tool is a `ToolError`: wrong arguments, a denial, a
    time-out, or the tool's own exception, with its class name and message but never its traceback.
    """


class FileError(SandboxError, OSError):
    """A file could not be read or written, in the guest or on the host."""


class _NotFoundError(FileError, FileNotFoundError): ...


class _ExistsError(FileError, FileExistsError): ...


class _IsAFolderError(FileError, IsADirectoryError): ...


class _NotAFolderError(FileError, NotADirectoryError): ...


class _ForbiddenError(FileError, PermissionError): ...


_FILE_ERRORS: dict[int | None, type[FileError]] = {
    errno.ENOENT: _NotFoundError,
    errno.EEXIST: _ExistsError,
    errno.EISDIR: _IsAFolderError,
    errno.ENOTDIR: _NotAFolderError,
    errno.EACCES: _ForbiddenError,
    errno.EPERM: _ForbiddenError,
    errno.EROFS: _ForbiddenError,
}


def some_of(paths: Sequence[str]) -> str:
    """The first few paths, for a message. They are quoted, since a guest may have named them."""
    named = ", ".join(f"{str(path)[:200]!r}" for path in paths[:_MAX_NAMED])
    return f"{named} and {len(paths) - _MAX_NAMED} more" if len(paths) > _MAX_NAMED else named


def file_error(code: int | None, message: str) -> FileError:
    return _FILE_ERRORS.get(code, FileError)(code or errno.EIO, message)


def host_file_error(error: OSError, doing: str, remedy: str = _CHECK_THE_PATH) -> FileError:
    """A bare OSError from the host's file system, as one that says what was going on."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        remedy = "Free some space on that disk."
    if file_limit_remedy := _out_of_files_remedy(error.errno):
        # Neither the task nor the path is at fault.
        return file_error(error.errno, f"{os.strerror(error.errno or 0)}. {file_limit_remedy}")
    where = f" ({error.filename})" if error.filename else ""
    return file_error(error.errno, f"Cannot {doing}: {error.strerror or error}{where}. {remedy}")


def _out_of_files_remedy(code: int | None) -> str | None:
    """If the error number means that no more files can be opened, say which limit to raise."""
    if code == errno.ENFILE:
        return "The whole host is out of them: raise the sysctl `fs.file-max`."
    if code != errno.EMFILE:
        return None
    if sys.platform == "win32":
        return "Close some files or sandboxes."
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return f"This process may have {soft} open. Close some files or sandboxes. {RAISE_FILE_LIMIT}"


def raise_if_out_of_files(error: OSError) -> None:
    """Raise a FileError in place of a bare OSError that means no more files can be opened."""
    if not isinstance(error, SandboxError) and error.errno in (errno.EMFILE, errno.ENFILE):
        raise host_file_error(error, "open a file or a socket") from error


@contextmanager
def host_files(doing: str, remedy: str = _CHECK_THE_PATH) -> Iterator[None]:
    """Raise `host_file_error` in place of a bare OSError."""
    try:
        yield
    except (SandboxError, TimeoutError):
        raise
    except OSError as error:
        raise host_file_error(error, doing, remedy) from error
