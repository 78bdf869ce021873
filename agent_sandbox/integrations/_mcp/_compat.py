"""One server for both major versions of the MCP SDK. Many applications are held to the first.

Their models name fields differently, so replies are given in the protocol's own JSON.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Self, cast

import mcp
from mcp import types
from mcp.server import Server
from pydantic import ValidationError

Json = dict[str, Any]
ListTools = Callable[[], Json]
CallTool = Callable[[str, Json, "Request"], Awaitable["Json | InputRequired"]]

_IS_VERSION_1 = not hasattr(mcp, "MCPError")
_ProtocolError: type[Exception] = vars(mcp)["McpError" if _IS_VERSION_1 else "MCPError"]
# From this revision on, a server sends no requests. It returns its question, and is called again.
_FIRST_WITH_RETRIES = "2026-07-28"
_QUESTION_KEY = "question"


class Form(NamedTuple):
    message: str
    schema: Json


class InputRequired(NamedTuple):
    """A question in place of a result. The client calls again, with `state` and its answer."""

    form: Form
    state: str


class Request:
    """A client's call of a tool, and the ways back to that client.

    Attributes:
        can_elicit: Whether the client shows forms.
        answers_by_retry: Whether a question must be an `InputRequired`, in place of `elicit`.
        state: In a retry, what the client says that the `InputRequired` had.
        answer: In a retry, the form's fields if the person accepted it.
    """

    def __init__(self, context: Any, params: types.CallToolRequestParams) -> None:
        self._session = context.session
        self._id = context.request_id
        if _IS_VERSION_1:
            self._progress_token = getattr(context.meta, "progressToken", None)
            capabilities = getattr(self._session.client_params, "capabilities", None)
        else:
            self._progress_token = (context.meta or {}).get("progress_token")
            capabilities = self._session.client_capabilities
        self.wants_progress = self._progress_token is not None
        modes = getattr(capabilities, "elicitation", None)
        # A client that names no mode has forms.
        self.can_elicit = modes is not None and (modes.form is not None or modes.url is None)
        self.answers_by_retry = (
            not _IS_VERSION_1 and context.protocol_version >= _FIRST_WITH_RETRIES
        )
        self.state: str | None = None
        self.answer: Json | None = None
        if self.answers_by_retry:
            self.state = params.request_state
            self.answer = _accepted_fields((params.input_responses or {}).get(_QUESTION_KEY))

    async def report_progress(self, progress: int, message: str) -> None:
        await self._session.send_progress_notification(
            self._progress_token, progress, message=message, related_request_id=self._id
        )

    async def elicit(self, form: Form) -> Json | None:
        """The form's fields, if the person accepts it."""
        try:
            result = await self._session.elicit_form(form.message, form.schema, self._id)
        except (_ProtocolError, ValidationError):
            return None
        return _accepted_fields(result)


def _accepted_fields(result: object) -> Json | None:
    if isinstance(result, types.ElicitResult) and result.action == "accept":
        return dict(result.content or {})
    return None


def _input_required(question: InputRequired) -> "types.InputRequiredResult":
    params = {"message": question.form.message, "requestedSchema": question.form.schema}
    requests = {_QUESTION_KEY: {"method": "elicitation/create", "params": params}}
    fields = {"inputRequests": requests, "requestState": question.state}
    return types.InputRequiredResult.model_validate(fields)


def invalid_params(message: str) -> Exception:
    if _IS_VERSION_1:
        error = types.ErrorData(code=types.INVALID_PARAMS, message=message)
        return _ProtocolError(error)
    return mcp.MCPError(types.INVALID_PARAMS, message)


def new_server(name: str, version: str, list_tools: ListTools, call_tool: CallTool) -> Server[Any]:
    async def on_list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult.model_validate(list_tools())

    async def on_call_tool(context: object, params: types.CallToolRequestParams) -> Any:
        reply = await call_tool(params.name, params.arguments or {}, Request(context, params))
        if isinstance(reply, InputRequired):
            return _input_required(reply)
        return types.CallToolResult.model_validate(reply)

    if not _IS_VERSION_1:
        return Server(name, version=version, on_list_tools=on_list_tools, on_call_tool=on_call_tool)
    # Its decorators would check the arguments themselves, and turn a protocol error into a result.
    server: Any = Server(name, version=version)
    handlers = server.request_handlers
    handlers[types.ListToolsRequest] = on_list_tools
    handlers[types.CallToolRequest] = lambda request: on_call_tool(
        server.request_context, request.params
    )
    return cast(Server[Any], server)


async def serve(server: Server[Any], incoming: Any, outgoing: Any) -> None:
    """Serve until the client leaves. That cancels its calls, which version 1 would wait for."""
    options = server.create_initialization_options()
    if not _IS_VERSION_1:
        await server.run(incoming, outgoing, options)
        return
    watched: Any = _WatchedStream(incoming)
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(server.run(watched, outgoing, options))
        await watched.closed.wait()
        serving.cancel()


class _WatchedStream:
    """The client's messages. The SDK closes this stream when they end, or when it stops."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.closed = asyncio.Event()

    def __aiter__(self) -> Any:
        return aiter(self._stream)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.closed.set()
        await self._stream.aclose()
