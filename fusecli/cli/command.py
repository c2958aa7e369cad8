"""Making a function a command: its groups of options are spread out, and its errors become messages."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Annotated, Any, NamedTuple

import typer

from fusecli import __version__
from fusecli.base.errors import as_fusecli_error
from fusecli.cli.console import show_error
from fusecli.cli.plain_values import PlainValuesCommand

_CLOSED_PIPE = 141
# In the help, a command's own panels come first, and then these, the rarer ones last.
_SHARED_PANELS = ("Output", "Tensors", "Padding", "Ids and tables", "Inputs", "Batches", "Where it runs", "Report")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fusecli {__version__}")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
]
_Unlisted = Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True, hidden=True)]


class Group(NamedTuple):
    """In `Annotated[T, Group(make)]`: the value is `make(...)`, whose parameters become the command's options."""

    make: Callable[..., Any]


def _group(parameter: inspect.Parameter) -> Group | None:
    return next((note for note in getattr(parameter.annotation, "__metadata__", ()) if isinstance(note, Group)), None)


def _options(function: Callable[..., Any]) -> list[inspect.Parameter]:
    options = []
    for parameter in inspect.signature(function).parameters.values():
        group = _group(parameter)
        options += _options(group.make) if group else [parameter.replace(kind=parameter.KEYWORD_ONLY)]
    return options


def _panel_rank(parameter: inspect.Parameter) -> int:
    panel = parameter.annotation.__metadata__[0].rich_help_panel
    return _SHARED_PANELS.index(panel) if panel in _SHARED_PANELS else -1


def _call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters.items()
    return function(
        **{name: _call(group.make, values) if (group := _group(one)) else values[name] for name, one in parameters}
    )


def register(app: typer.Typer, name: str, module: ModuleType) -> None:
    """`module` has the function `command` and the text `EXAMPLE`."""

    def guarded(**values: Any) -> None:
        try:
            status = _call(module.command, values)
        except BrokenPipeError:
            status = _CLOSED_PIPE
        except Exception as failure:
            error = as_fusecli_error(failure)
            show_error(error)
            status = error.exit_status
        raise typer.Exit(status or 0)

    version = inspect.Parameter("version", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Unlisted)
    options = [*sorted(_options(module.command), key=_panel_rank), version]
    guarded.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    # Typer wraps the function, and a wrapper gets its annotations through __annotate__.
    annotations = guarded.__annotations__ = {option.name: option.annotation for option in options}
    guarded.__annotate__ = lambda _format: annotations
    app.command(name, cls=PlainValuesCommand, help=module.command.__doc__, epilog=f"Example: {module.EXAMPLE}")(guarded)
