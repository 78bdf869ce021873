"""Makes a host tool of a plain function, from its signature and its docstring."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from agent_sandbox._errors import InvalidArgumentError, ToolError
from agent_sandbox._host_tools.checks import describe_mistakes
from agent_sandbox._host_tools.definition import Arguments, HostTool, Invocation, Parameter
from agent_sandbox._host_tools.type_names import default_text, name_of_annotation

_Kind = inspect.Parameter


def from_function(function: Callable[..., Any]) -> HostTool:
    wrapped = _Function(function)
    is_async = inspect.iscoroutinefunction(function)
    return HostTool(
        name=wrapped.name,
        description=inspect.getdoc(wrapped.target) or "",
        parameters=tuple(wrapped.parameters),
        returns=return_type(function),
        check=wrapped.check,
        call=None if is_async else wrapped.call,
        acall=wrapped.call if is_async else None,
        takes_other_keywords=wrapped.other_keywords is not None,
    )


def return_type(function: Callable[..., Any]) -> str:
    """The type of a function's result as the code gets it, or nothing if it is not annotated."""
    annotation = inspect.signature(function).return_annotation
    if annotation is inspect.Signature.empty:
        return ""
    try:
        return name_of_annotation(_resolved(annotation, function))
    except (NameError, AttributeError, TypeError, SyntaxError):
        # Only a type checker, or a reader, can make sense of it.
        return str(annotation)


class _Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        declared = _as_declared(function)
        self.target = _target_of(declared)
        self.name: str = getattr(function, "__name__", None) or _name_of(self.target)
        if self.name == "<lambda>":
            raise InvalidArgumentError("A tool needs a name, so define it with `def`.")
        try:
            self._signature = inspect.signature(declared)
        except ValueError:
            raise InvalidArgumentError(f"The tool {self.name} has no signature.") from None
        # What the application has fixed, such as the user's id, is not the code's to change.
        self._fixed = _fixed_keywords(function)
        self._adapters: dict[str, TypeAdapter[Any]] = {}
        self.parameters: list[Parameter] = []
        self.other_keywords: TypeAdapter[Any] | None = None
        for parameter in self._signature.parameters.values():
            if parameter.name not in self._fixed:
                self._add(parameter)

    def check(self, arguments: Arguments) -> Arguments:
        checked = {}
        for name, value in arguments.items():
            adapter = self._adapters.get(name, self.other_keywords)
            if adapter is None or name in self._fixed:
                raise ToolError(f"it takes no argument {name!r}")
            try:
                converted = adapter.validate_python(value)
                # Pydantic would check an Iterable's items only as the tool reads them.
                checked[name] = list(converted) if isinstance(converted, Iterator) else converted
            except ValidationError as error:
                raise ToolError(describe_mistakes(error, name)) from None
        return checked

    def call(self, invocation: Invocation) -> Any:
        keywords = dict(invocation.arguments)
        positional = []
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is _Kind.VAR_POSITIONAL:
                positional += keywords.pop(name, ())
            elif parameter.kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD):
                positional.append(keywords.pop(name, parameter.default))
        result = self._function(*positional, **keywords)
        return _collected(result) if inspect.isasyncgen(result) else result

    def _add(self, parameter: inspect.Parameter) -> None:
        has_default = parameter.default is not _Kind.empty
        try:
            annotation: Any = Any
            if parameter.annotation is not _Kind.empty:
                annotation = _resolved(parameter.annotation, self._function)
            is_variadic = parameter.kind is _Kind.VAR_POSITIONAL
            adapter = TypeAdapter(list[annotation] if is_variadic else annotation)
        except (NameError, PydanticUserError):
            if not has_default:
                raise InvalidArgumentError(
                    f"The code cannot pass `{parameter}` to the tool {self.name}: it passes only "
                    "JSON values and bytes. Fix that argument with functools.partial."
                ) from None
            self._fixed.add(parameter.name)
            return
        if parameter.kind is _Kind.VAR_KEYWORD:
            self.other_keywords = adapter
            return
        self._adapters[parameter.name] = adapter
        self.parameters.append(
            Parameter(
                parameter.name,
                type="" if annotation is Any else name_of_annotation(annotation),
                is_required=not (has_default or is_variadic),
                default=default_text(parameter.default) if has_default else "",
                is_variadic=is_variadic,
            )
        )


async def _collected(items: AsyncIterator[object]) -> list[object]:
    return [item async for item in items]


def _as_declared(function: Callable[..., Any]) -> Callable[..., Any]:
    """A partial that has been given its function's name would show that one's whole signature."""
    inner = inspect.unwrap(
        function, stop=lambda layer: isinstance(layer, partial) or hasattr(layer, "__signature__")
    )
    if not isinstance(inner, partial):
        return function
    return partial(_as_declared(inner.func), *inner.args, **inner.keywords)


def _fixed_keywords(function: Callable[..., Any]) -> set[str]:
    """Those of each partial, also beneath a decorator. A caller could override any of them."""
    inner = inspect.unwrap(function, stop=lambda layer: isinstance(layer, partial))
    return {*inner.keywords, *_fixed_keywords(inner.func)} if isinstance(inner, partial) else set()


def _target_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, partial) else function


def _name_of(target: object) -> str:
    return getattr(target, "__name__", type(target).__name__)


def _resolved(annotation: object, function: Callable[..., Any]) -> Any:
    """Each is resolved alone, so that one unknown name does not hide the others."""
    target = inspect.unwrap(_target_of(_as_declared(function)))
    names = getattr(target, "__globals__", None) or vars(inspect.getmodule(target) or object)
    holder = SimpleNamespace(__annotations__={"value": annotation})
    return get_type_hints(holder, dict(names), include_extras=True)["value"]
