"""fusecli fuse"""

from contextlib import ExitStack
from typing import Annotated

from fusecli.base.errors import UsageError
from fusecli.batch.discovery import find_inputs
from fusecli.cli.command import Group
from fusecli.cli.narrator import Narrator
from fusecli.cli.options import option
from fusecli.cli.run_options import Runs
from fusecli.cli.weight_options import HIDDEN_DIM, SEED, Designed, Located
from fusecli.fusion.run import FuseRequest, FuseRun, new_weights

EXAMPLE = "fusecli fuse features.safetensors --weights last.ckpt --features rgb,depth --query rgb --heads 4"


def _request(
    *,
    weights: Annotated[
        str | None, option("Weights", "--weights", metavar="FILE", help="Trained weights: safetensors, .pt or .ckpt.")
    ] = None,
    locator: Located,
    hidden_dim: Annotated[int | None, HIDDEN_DIM] = None,
    seed: Annotated[int | None, SEED] = None,
    save_to: Annotated[
        str | None, option("Weights", "--save-weights", metavar="FILE", help="Keep the weights, with their settings.")
    ] = None,
    design: Designed,
    attention: Annotated[
        bool, option("Fusion", "--attention", help="Also write the attention weights, averaged over heads.")
    ] = False,
    plot: Annotated[
        str | None, option("Fusion", "--plot", metavar="FILE", help="Draw the attention as a heat map (.png or .svg).")
    ] = None,
) -> FuseRequest:
    for flag, is_given in (
        ("--weights", weights is not None),
        ("--prefix", locator.prefix is not None),
        ("--rename", locator.renames),
    ):
        if hidden_dim and is_given:
            cause = f"--hidden-dim {hidden_dim} makes new weights, and {flag} reads trained ones"
            raise UsageError(cause, "Drop one: trained weights carry their own hidden width.")
    if seed is not None and not hidden_dim:
        raise UsageError("--seed is for new weights", "Add --hidden-dim H, or drop --seed.")
    new = new_weights(design, hidden_dim, seed) if hidden_dim else None
    request = FuseRequest(design, weights, locator._replace(fusion=design.fusion), new, attention, plot, save_to)
    request.check_names()
    return request


def command(request: Annotated[FuseRequest, Group(_request)], running: Runs) -> int:
    """Fuse features of different widths: by attention of a query over the others, by concatenation, or by an MLP.

    Without --weights or --hidden-dim, the file fusion.weights.safetensors beside the input is used.
    """
    with ExitStack() as spools:
        found = find_inputs(running.options.inputs, running.options.path, spools)
        return Narrator(FuseRun(request, found, running.options), running.reporting).execute()
