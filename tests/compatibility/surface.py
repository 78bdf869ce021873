"""Describes the public interface of whichever copy of the library is imported, and compares two.

Run as `surface.py FILE`, it writes the description as JSON. It must work with every release, so it
imports no private name. A description maps each public name to its `kind`, and to its `parameters`
or `bases` where it has any.
"""

import collections.abc
import importlib
import importlib.metadata
import inspect
import json
import pkgutil
import re
import sys
import typing
from pathlib import Path

import pydantic
import typer

import agent_sandbox
from agent_sandbox import Image, Policy, Sandbox, integrations

PROTOCOL_METHODS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__aiter__"}
# Applications get these from the library, so their constructors are not public.
NOT_CONSTRUCTED = {"Changes", "FileEntry", "OutputChunk", "Process", "Scope"}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
REQUIRED = "<required>"
# A key of a TypedDict may be left out, but its default cannot be read.
OPTIONAL = "<optional>"


def exports():
    """Returns each exported object by its name, such as `Sandbox` or `langchain.sandbox_tool`."""
    found = {name: getattr(agent_sandbox, name) for name in agent_sandbox.__all__}
    for info in pkgutil.iter_modules(integrations.__path__):
        if not info.name.startswith("_"):
            module = importlib.import_module(f"{integrations.__name__}.{info.name}")
            found |= {f"{info.name}.{name}": getattr(module, name) for name in module.__all__}
    return found


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "agent_sandbox"


def parameter(name, kind, default):
    return {"name": name, "kind": kind, "default": default}


def parameters_of(function):
    """Lists a callable's parameters, with the keys of `**options: Unpack[...]` as keywords."""
    found = []
    for declared in inspect.signature(function).parameters.values():
        annotation = declared.annotation
        if declared.kind is declared.VAR_KEYWORD and isinstance(annotation, str):
            annotation = eval(annotation, vars(inspect.getmodule(function)))
        if typing.get_origin(annotation) is typing.Unpack:
            (options,) = typing.get_args(annotation)
            for key in options.__annotations__:
                default = REQUIRED if key in options.__required_keys__ else OPTIONAL
                found.append(parameter(key, "KEYWORD_ONLY", default))
        elif declared.name != "self":
            default = REQUIRED if declared.default is declared.empty else repr(declared.default)
            default = re.sub(r" at 0x\w+", "", default)
            found.append(parameter(declared.name, declared.kind.name, default))
    return found


def is_awaited(function):
    """A plain function that returns a coroutine is called just as an async one is."""
    unwrapped = inspect.unwrap(function)
    returns = getattr(unwrapped, "__annotations__", {}).get("return")
    if typing.get_origin(returns) is collections.abc.Coroutine:
        return True
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(unwrapped)


def describe_function(function):
    kind = "class method" if inspect.ismethod(function) else "function"
    if is_awaited(function):
        kind = f"async {kind}"
    return {"kind": kind, "parameters": parameters_of(function)}


def describe_class(name, cls):
    exported = [getattr(agent_sandbox, export) for export in agent_sandbox.__all__]
    bases = [base.__name__ for base in cls.__mro__[1:] if base in exported or not is_ours(base)]
    description = {"kind": "class", "bases": bases}
    if issubclass(cls, pydantic.BaseModel):
        cls.model_rebuild()  # Its signature is built at first use.
    if issubclass(cls, Exception):
        assert "a message" in str(cls("a message")), f"{name} no longer takes a message"
    elif name not in NOT_CONSTRUCTED:
        description["parameters"] = parameters_of(cls)
    return description


def describe_members(name, cls):
    """A field, a property and an instance's variable are all an `attribute` to a caller."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.partition(".")[0] in ("builtins", "pydantic"):
            continue
        for member in [*inspect.get_annotations(base), *vars(base)]:
            if member.startswith("_") and member not in PROTOCOL_METHODS:
                continue
            value = getattr(cls, member, None)
            if member in PROTOCOL_METHODS:
                found[f"{name}.{member}"] = {"kind": "protocol method"}
            elif inspect.isfunction(value) or inspect.ismethod(value):
                found[f"{name}.{member}"] = describe_function(value)
            else:
                found[f"{name}.{member}"] = {"kind": "attribute"}
    return found


def describe_exports(objects):
    found = {}
    for name, value in objects.items():
        if inspect.isclass(value):
            found[name] = describe_class(name, value)
            found |= describe_members(name, value)
        else:
            found[name] = describe_function(value)
    return found


def describe_instances():
    """Describes what only a live object has, such as `Sandbox.files` and `Process.stdin`."""
    with Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="gvisor") as sandbox:
        process = sandbox.spawn("true")
        instances = {
            "Sandbox": sandbox,
            "Sandbox.files": sandbox.files,
            "Process": process,
            "Process.stdin": process.stdin,
            "Process.stdout": process.stdout,
            "Process.stderr": process.stderr,
            "Scope": agent_sandbox.scope("key"),
        }
    found = {}
    for name, instance in instances.items():
        found |= describe_members(name, type(instance))
        for variable in getattr(instance, "__dict__", ()):
            if not variable.startswith("_"):
                found[f"{name}.{variable}"] = {"kind": "attribute"}
    return found


def describe_command(name, command):
    """A command's arguments count as positional parameters, and its flags as keywords."""
    parameters = []
    for position, declared in enumerate(p for p in command.params if p.param_type_name != "option"):
        default = REQUIRED if declared.required else repr(declared.default)
        label = f"argument {position + 1} (nargs={declared.nargs})"
        parameters.append(parameter(label, "POSITIONAL_ONLY", default))
    for declared in (p for p in command.params if p.param_type_name == "option"):
        default = REQUIRED if declared.required else repr(declared.default)
        value = "" if declared.is_flag else " VALUE"
        for flag in declared.opts + declared.secondary_opts:
            parameters.append(parameter(flag + value, "KEYWORD_ONLY", default))
    found = {name: {"kind": "command", "parameters": parameters}}
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        found |= describe_command(f"{name} {subcommand_name}", subcommand)
    return found


def describe_distribution():
    """Describes the extras, the commands and the environment variables."""
    distribution = importlib.metadata.distribution("agent-microvm")
    extras = distribution.metadata.get_all("Provides-Extra")
    found = {f"agent-microvm[{extra}]": {"kind": "extra"} for extra in extras}
    for script in distribution.entry_points.select(group="console_scripts"):
        module = importlib.import_module(script.module)
        found |= describe_command(script.name, typer.main.get_command(module.app))
    for source in Path(agent_sandbox.__file__).parent.rglob("*.py"):
        for variable in re.findall(r"AGENT_SANDBOX_[A-Z_]+", source.read_text()):
            found[variable] = {"kind": "variable"}
    return found


def breaking_changes(old, new):
    """Lists each way in which code that was written for `old` could fail with `new`."""
    problems = []
    for name, before in old.items():
        after = new.get(name)
        if after is None:
            problems.append(f"{name} is gone")
            continue
        if after["kind"] != before["kind"]:
            problems.append(f"{name} changed from {before['kind']} to {after['kind']}")
            continue
        for base in before.get("bases", ()):
            if base not in after["bases"]:
                problems.append(f"{name} is no longer a {base}")
        if "parameters" in before:
            changes = _parameter_changes(before["parameters"], after["parameters"])
            problems += [f"{name}: {change}" for change in changes]
    return problems


def _parameter_changes(old, new):
    remaining = {after["name"]: after for after in new}
    for position, before in enumerate(old):
        name = before["name"]
        after = remaining.pop(name, None)
        if after is None:
            yield f"{name} is gone"
        elif after["kind"] not in (before["kind"], "POSITIONAL_OR_KEYWORD"):
            yield f"{name} became {after['kind']}"
        elif before["kind"] in POSITIONAL and new.index(after) != position:
            yield f"{name} moved"
        elif not _default_is_kept(before["default"], after["default"]):
            yield f"the default of {name} changed from {before['default']} to {after['default']}"
    for name, added in remaining.items():
        if added["default"] == REQUIRED and added["kind"] not in VARIADIC:
            yield f"{name} is new and required"


def _default_is_kept(before, after):
    if before == OPTIONAL:
        return after != REQUIRED
    return before in (REQUIRED, after)


if __name__ == "__main__":
    description = describe_exports(exports()) | describe_instances() | describe_distribution()
    Path(sys.argv[1]).write_text(json.dumps(description, indent=1))
