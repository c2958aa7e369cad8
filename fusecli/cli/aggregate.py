"""fusecli aggregate"""

from contextlib import ExitStack
from typing import Annotated

from fusecli.aggregate.modes import MODES
from fusecli.aggregate.plan import Aggregation
from fusecli.aggregate.recipe import Recipe, parse_combination, parse_modes
from fusecli.batch.discovery import find_inputs
from fusecli.batch.run import Run
from fusecli.cli.command import Group
from fusecli.cli.narrator import Narrator
from fusecli.cli.options import option
from fusecli.cli.run_options import Runs

EXAMPLE = "fusecli aggregate slides/ --mode average --merge -o all.safetensors"
_PANEL = "Aggregation"
Skip = Annotated[int, option(_PANEL, "--skip", min=0, max=10**9, metavar="N", help="Leave out the first N real steps.")]
SkipLast = Annotated[
    int, option(_PANEL, "--skip-last", min=0, max=10**9, metavar="N", help="Leave out the last N real steps.")
]


def aggregation_of(
    mode: Annotated[
        str, option(_PANEL, "-m", "--mode", metavar="MODE[,MODE]", help=f"auto (last), {', '.join(MODES)}.")
    ] = "auto",
    normalize: Annotated[bool, option(_PANEL, "--normalize", help="Give the result an L2 norm of 1.")] = False,
    combine: Annotated[
        str,
        option(
            _PANEL,
            "--combine",
            metavar="HOW",
            help="Join the scales by concat, mean, sum, stack, steps, or weights 0.2,0.8.",
        ),
    ] = "concat",
    skip: Skip = 0,
    skip_last: SkipLast = 0,
    segments: Annotated[
        str | None,
        option(_PANEL, "--segments", metavar="NAME", help="Pool each word or chunk, by an id for each step."),
    ] = None,
    truncate: Annotated[
        int | None, option(_PANEL, "--truncate", min=1, metavar="N", help="Use only each scale's first N units.")
    ] = None,
    normalize_each: Annotated[
        bool, option(_PANEL, "--normalize-each", help="Give each scale's part an L2 norm of 1.")
    ] = False,
    bidirectional: Annotated[
        bool, option(_PANEL, "--bidirectional", help="For last: the units' second half comes from the first step.")
    ] = False,
    pad: Annotated[bool, option(_PANEL, "--pad", help="For flatten: fill shorter scales with zeros.")] = False,
) -> Aggregation:
    recipe = Recipe(
        modes=parse_modes(mode),
        pad=pad,
        normalize=normalize,
        normalize_each=normalize_each,
        skip=skip,
        bidirectional=bidirectional,
        skip_last=skip_last,
        truncate=truncate,
        combine=parse_combination(combine),
        segments=segments,
    )
    return Aggregation(recipe, names_pooling=mode.strip().lower() != "auto")


def command(aggregation: Annotated[Aggregation, Group(aggregation_of)], running: Runs) -> int:
    """Pool each row's steps into one vector, for one or several layers or scales."""
    with ExitStack() as spools:
        found = find_inputs(running.options.inputs, running.options.path, spools)
        return Narrator(Run(aggregation, found, running.options), running.reporting).execute()
