"""Checks arguments against a framework's schema for a tool: a pydantic model, or JSON Schema."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from agent_sandbox._errors import ToolError
from agent_sandbox._host_tools.definition import Arguments

_MAX_MISTAKES = 3
_MAX_MESSAGE_LENGTH = 300

Check = Callable[[Arguments], Arguments]


def model_check(model: type[BaseModel]) -> Check:
    """The result has only the arguments that were given, converted to their fields' types."""
    fields = {field.alias or name: name for name, field in model.model_fields.items()}

    def check(arguments: Arguments) -> Arguments:
        try:
            checked = dict(model.model_validate(arguments))
        except ValidationError as error:
            raise ToolError(describe_mistakes(error)) from None
        return {name: checked.get(fields.get(name, name)) for name in arguments}

    return check


def schema_check(schema: Mapping[str, Any]) -> Check:
    # Each extra whose tools may have such a schema installs these.
    from jsonschema import Draft202012Validator, exceptions, validators
    from referencing import Registry

    kind = validators.validator_for(schema, default=Draft202012Validator)
    # With an empty registry, a `$ref` in an MCP server's schema cannot make this host fetch a URL.
    validator = kind(schema, registry=Registry())

    def check(arguments: Arguments) -> Arguments:
        mistake = next(validator.iter_errors(arguments), None)
        if mistake is None:
            return arguments
        mistake = exceptions.best_match([mistake])
        place = ".".join(map(str, mistake.absolute_path))
        raise ToolError(_mistake(place, mistake.message))

    return check


def describe_mistakes(error: ValidationError, *beneath: str) -> str:
    mistakes = error.errors(include_url=False, include_input=False, include_context=False)
    return "; ".join(
        _mistake(".".join(map(str, (*beneath, *mistake["loc"]))), mistake["msg"])
        for mistake in mistakes[:_MAX_MISTAKES]
    )


def _mistake(place: str, message: str) -> str:
    # The end of a long message says what is wrong with the value at its start.
    message = message[-_MAX_MESSAGE_LENGTH:]
    return f"{place[:_MAX_MESSAGE_LENGTH]}: {message}" if place else message
