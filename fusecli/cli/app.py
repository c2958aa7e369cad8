"""The Typer application."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import typer

from fusecli.cli.command import Version, register
from fusecli.cli.plain_values import PlainGroup

_COMMANDS = ("inspect", "probe", "aggregate", "fuse", "fit", "import-weights", "diff")


def _root(_version: Version = False) -> None:
    """Pool and fuse cached features, straight from the files that hold them."""


def _application(commands: Sequence[str], **settings: Any) -> typer.Typer:
    app = typer.Typer(pretty_exceptions_enable=False, **settings)
    for name in commands:
        register(app, name, import_module(f"fusecli.cli.{name.replace('-', '_')}"))
    return app


def run(arguments: Sequence[str]) -> None:
    """Ends in SystemExit. When a command is named, it alone is imported and built."""
    name, help_names = "fusecli", ["-h", "--help"]
    if arguments and arguments[0] in _COMMANDS:
        app = _application(arguments[:1], add_completion=False)
        name, arguments = f"fusecli {arguments[0]}", arguments[1:]
    else:
        epilog = "Not sure what fits a file? Run: fusecli inspect FILE"
        app = _application(_COMMANDS, callback=_root, cls=PlainGroup, no_args_is_help=True, epilog=epilog)
    app(list(arguments), prog_name=name, help_option_names=help_names)
