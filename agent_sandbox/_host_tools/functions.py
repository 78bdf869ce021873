"""Makes a host tool of a plain function, from its signature and its docstring."""

import inspect
from collections.abc import Callable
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
    except NameError:
        # Its type is imported only for type checkers.
        return str(annotation)


class _Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.target = _target_of(function)
        self.name: str = getattr(function, "__name__", None) or _name_of(self.target)
        if self.name == "<lambda>":
            raise InvalidArgumentError("A tool needs a name, so define it with `def`.")
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            raise InvalidArgumentError(f"The tool {self.name} has no signature.") from None
        # What the application has fixed, such as the user's id, is not the code's to change.
        self._fixed = set(function.keywords) if isinstance(function, partial) else set()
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
                checked[name] = adapter.validate_python(value)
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
        return self._function(*positional, **keywords)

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


def _target_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, partial) else function


def _name_of(target: object) -> str:
    return getattr(target, "__name__", type(target).__name__)


def _resolved(annotation: object, function: Callable[..., Any]) -> Any:
    """Each is resolved alone, so that one unknown name does not hide the others."""
    target = inspect.unwrap(_target_of(function))
    names = getattr(target, "__globals__", None) or vars(inspect.getmodule(target) or object)
    holder = SimpleNamespace(__annotations__={"value": annotation})
    return get_type_hints(holder, dict(names), include_extras=True)["value"]
