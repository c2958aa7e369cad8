"""Sparing plain option values Typer's validation, which imports pydantic and so takes a third of a small job's time.

Only values that are plainly valid take this way. The rest go on to Typer, which also words the errors.
"""

from collections.abc import Iterable
from functools import partial
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from typer.core import TyperCommand, TyperGroup


class PlainValuesCommand(TyperCommand):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        annotations = settings["callback"].__annotations__
        for parameter in self.params:
            kind, declaration = get_args(annotations[parameter.name])
            if get_origin(kind) in (Union, UnionType):
                kind = get_args(kind)[0]
            process = partial(_process, parameter.process_value, kind, declaration, parameter.required)
            parameter.process_value = process  # type: ignore[method-assign]

    def get_help_option(self, ctx: Any) -> Any:
        option = super().get_help_option(ctx)
        if option:
            option.default = False  # its own default, None, would be validated
            option.hidden = True  # else it gets a panel of its own, above the command's options
        return option

    def format_help(self, ctx: Any, formatter: Any) -> None:
        without_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


class PlainGroup(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        without_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


def without_types(parameters: Iterable[Any]) -> None:
    """Typer would print <bool> beside a switch, <list[str]> beside the inputs, and a range beside a number."""
    for parameter in parameters:
        parameter._get_constraint_help = list
        if parameter.param_type_name == "argument" or parameter.is_flag:
            parameter.display_type_rich = lambda ctx: None


def _process(validate: Any, kind: Any, declaration: Any, required: bool, context: Any, value: Any) -> Any:
    if value is None or value == ():
        return validate(context, value) if required else None
    if value and declaration.callback:
        return validate(context, value)
    if kind == list[str]:
        return list(value)
    if kind is int and isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 10:
        lowest, highest = declaration.min or 0, declaration.max or int(value)
        return int(value) if lowest <= int(value) <= highest else validate(context, value)
    if type(value) is kind or (get_origin(kind) is Literal and value in get_args(kind)):
        return value
    return validate(context, value)
