"""A Griffe extension that shows each option and the value of each default.

It imports no framework, so the site builds without the extras.
"""

from contextlib import suppress
from typing import get_args

import griffe

import agent_sandbox
from agent_sandbox._agents import options as tool_options
from agent_sandbox._config import options as sandbox_options

DECLARATIONS = vars(sandbox_options) | vars(tool_options)


def keyword(name, default, annotation=None):
    kind = griffe.ParameterKind.keyword_only
    return griffe.Parameter(name, kind=kind, default=repr(default), annotation=annotation)


class Signatures(griffe.Extension):
    def on_function(self, *, func, **_):
        for parameter in func.parameters:
            default = parameter.default
            if isinstance(default, griffe.ExprName) and default.name.isupper():
                with suppress(KeyError):  # It is another package's constant.
                    parameter.default = func.modules_collection[default.canonical_path].value
        if any(str(decorator.value) == "lists_options" for decorator in func.decorators):
            self.spell_out_options(func)

    def spell_out_options(self, func):
        """Does what `lists_options` does at run time."""
        *parameters, variadic = func.parameters
        declaration = func.modules_collection[variadic.annotation.slice.canonical_path]
        lines = []
        for name, annotated in DECLARATIONS[declaration.name].__annotations__.items():
            option = get_args(annotated)[1]
            annotation = declaration.all_members[name].annotation.slice.elements[0]
            parameters.append(keyword(name, option.default, annotation))
            lines.append(f"    {name}: {option.doc}")
        func.parameters = griffe.Parameters(*parameters)
        func.docstring.value = func.docstring.value.replace("    **options", "\n".join(lines))

    def on_class_members(self, *, cls, **_):
        """Gives `Policy` the constructor that pydantic makes, which shows each default."""
        if cls.path != "agent_sandbox._policy.policy.Policy":
            return
        policy = agent_sandbox.Policy()
        fields = [keyword(name, getattr(policy, name)) for name in type(policy).model_fields]
        parameters = griffe.Parameters(griffe.Parameter("self"), *fields)
        cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
