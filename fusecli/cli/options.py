"""Declaring options, and the small groups that most commands share. A function here turns a group into one value."""

from typing import Annotated, Any, NamedTuple

import typer

from fusecli.base.cores import usable_cores
from fusecli.cli.command import Group

Texts = list[str] | None


def option(panel: str, *names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


class Reporting(NamedTuple):
    json: bool
    quiet: bool

    @property
    def for_people(self) -> bool:
        return not (self.json or self.quiet)


Json = Annotated[bool, option("Report", "--json", help="Print JSON instead, a line for each job.")]


def _reporting(
    as_json: Json = False,
    quiet: Annotated[bool, option("Report", "-q", "--quiet", help="Print nothing on success.")] = False,
) -> Reporting:
    return Reporting(as_json, quiet)


def _threads(
    threads: Annotated[
        int | None,
        option("Where it runs", "--threads", min=1, metavar="N", help="Threads in all; by default, the usable cores."),
    ] = None,
) -> int:
    return min(threads or usable_cores(), usable_cores())


def split_names(texts: Texts) -> tuple[str, ...]:
    return tuple(name.strip() for text in texts or () for name in text.split(",") if name.strip())


Report = Annotated[Reporting, Group(_reporting)]
Threads = Annotated[int, Group(_threads)]
Device = Annotated[
    str,
    option(
        "Where it runs", "--device", metavar="auto|cpu|cuda[:N]", help="auto takes a GPU only where that is faster."
    ),
]
Force = Annotated[
    bool, option("Output", "--force", help="Replace a file that isn't an earlier result. Never an input.")
]
