"""The options that describe a fusion, shared by fuse, import-weights and fit."""

from typing import Annotated, NamedTuple

from fusecli.base import limits
from fusecli.base.errors import InputError, UsageError, blame_file
from fusecli.cli.command import Group
from fusecli.cli.options import option
from fusecli.files.overwrite import FileId
from fusecli.fusion.formula import check_heads
from fusecli.fusion.pairing import with_heads
from fusecli.fusion.storage import load_weights
from fusecli.fusion.weights import DEFAULT_HEADS, NewWeights, Weights


class Architecture(NamedTuple):
    """None stands for what the weights say, or the default."""

    query: str | None
    heads: int | None
    residual: bool | None
    norm: bool | None

    def seeded(self, hidden: int, seed: int | None) -> NewWeights:
        check_heads(hidden, self.heads or DEFAULT_HEADS, UsageError)
        return NewWeights(hidden, self.heads or DEFAULT_HEADS, self.norm is not False, seed or 0)

    def load(self, path: str, prefix: str | None) -> tuple[Weights, set[FileId]]:
        weights, files = load_weights(path, prefix)
        if self.norm not in (None, weights.norm):
            flag, have = ("--norm", "have no") if self.norm else ("--no-norm", "were trained with")
            raise InputError(f"{flag} contradicts the weights, which {have} norms", f"Drop {flag}.", path)
        with blame_file(path):
            return with_heads(weights, self.heads), files


def _architecture(
    query: Annotated[
        str | None, option("Fusion", "--query", metavar="NAME", help="The feature that attends over the others.")
    ] = None,
    heads: Annotated[
        int | None,
        option("Fusion", "--heads", min=1, metavar="N", help=f"Attention heads; {DEFAULT_HEADS} for new weights."),
    ] = None,
    residual: Annotated[
        bool | None,
        option(
            "Fusion", "--residual/--no-residual", help="Add the query to the attention's output.", show_default=False
        ),
    ] = None,
    norm: Annotated[
        bool | None,
        option("Fusion", "--norm/--no-norm", help="Apply a LayerNorm to each projection.", show_default=False),
    ] = None,
) -> Architecture:
    return Architecture(query, heads, residual, norm)


Design = Annotated[Architecture, Group(_architecture)]
Prefix = Annotated[
    str | None,
    option("Weights", "--prefix", metavar="TEXT", help="Which block of a checkpoint; the end of its name is enough."),
]
HIDDEN_DIM = option(
    "Weights", "--hidden-dim", min=1, max=limits.HIDDEN_WIDTH, metavar="H", help="The hidden width of new weights."
)
SEED = option("Weights", "--seed", min=0, max=2**32 - 1, metavar="N", help="The seed of new weights; 0 by default.")
