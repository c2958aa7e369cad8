"""The Typer application."""

from collections.abc import Sequence
from importlib import import_module

import typer

from fusecli.cli.command import Version, register

_COMMANDS = ("aggregate", "fuse", "inspect", "import-weights", "fit")


def _root(_version: Version = False) -> None:
    """Aggregate multi-scale outputs, and fuse features with attention, from files of any size."""


def build(commands: Sequence[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(
        callback=_root if len(commands) > 1 else lambda: None,
        no_args_is_help=True,
        add_completion=len(commands) > 1,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        epilog="Not sure what fits a file? Run: fusecli inspect FILE",
    )
    for name in commands:
        register(app, name, import_module(f"fusecli.cli.{name.replace('-', '_')}"))
    return app


def run(arguments: Sequence[str]) -> None:
    """Ends in SystemExit. Only the command that is called is imported and built."""
    app = build(arguments[:1]) if arguments and arguments[0] in _COMMANDS else build()
    app(list(arguments), prog_name="fusecli")
