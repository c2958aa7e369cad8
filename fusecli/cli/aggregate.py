"""fusecli aggregate"""

from contextlib import ExitStack
from typing import Annotated

from fusecli.aggregate.plan import Aggregation
from fusecli.aggregate.recipe import MODES, Recipe, parse_modes
from fusecli.batch.discovery import find_inputs
from fusecli.cli.command import Group
from fusecli.cli.options import Running, option
from fusecli.cli.running import Narrator, prepare_run

EXAMPLE = "fusecli aggregate scales.safetensors --mode average -o pooled.safetensors"
_PANEL = "Aggregation"


def _recipe(
    mode: Annotated[
        str, option(_PANEL, "-m", "--mode", metavar="MODE[,MODE]", help=f"auto (last), {', '.join(MODES)}.")
    ] = "auto",
    pad: Annotated[bool, option(_PANEL, "--pad", help="For flatten: fill shorter scales with zeros.")] = False,
    normalize: Annotated[bool, option(_PANEL, "--normalize", help="Give the result an L2 norm of 1.")] = False,
    normalize_each: Annotated[
        bool, option(_PANEL, "--normalize-each", help="Give each scale's part an L2 norm of 1.")
    ] = False,
    skip: Annotated[
        int, option(_PANEL, "--skip", min=0, max=10**9, metavar="N", help="Treat the first N real steps as padding.")
    ] = 0,
    bidirectional: Annotated[
        bool, option(_PANEL, "--bidirectional", help="For last: the units' second half comes from the first step.")
    ] = False,
) -> Recipe:
    return Recipe(parse_modes(mode), pad, normalize, normalize_each, skip, bidirectional)


def command(recipe: Annotated[Recipe, Group(_recipe)], options: Running) -> int:
    """Pool or stack several scales of (batch, time, units) into one tensor."""
    with ExitStack() as spools:
        found = find_inputs(options.inputs, options.path, spools)
        return Narrator(prepare_run(Aggregation(recipe), found, options, set()), options, found.batch).execute()
