"""The options that describe a fusion, shared by fuse, import-weights and fit."""

from typing import Annotated, Literal

from fusecli.base import limits
from fusecli.base.errors import UsageError
from fusecli.cli.command import Group
from fusecli.cli.options import Texts, option
from fusecli.fusion.checkpoint import Locator
from fusecli.fusion.model import Design
from fusecli.fusion.weights import DEFAULT_HEADS, FUSIONS


def parse_fusions(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if unknown := [name for name in names if name not in FUSIONS]:
        raise UsageError(f"unknown fusion '{unknown[0]}'", f"The fusions are {', '.join(FUSIONS)}.")
    return names


def _attention(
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
) -> Design:
    return Design(query=query, heads=heads, residual=residual, norm=norm)


AttentionDesign = Annotated[Design, Group(_attention)]


def _design(
    attention: AttentionDesign,
    fusion: Annotated[
        str | None,
        option(
            "Fusion", "--fusion", metavar="KIND", help="attention, concat or mlp; by default what the weights show."
        ),
    ] = None,
    activation: Annotated[
        Literal["gelu", "relu", "silu", "tanh"] | None,
        option("Fusion", "--activation", metavar="NAME", help="The MLP's: gelu, relu, silu or tanh."),
    ] = None,
) -> Design:
    kinds = () if fusion is None else parse_fusions(fusion)
    if len(kinds) > 1:
        raise UsageError(f"--fusion can't be '{fusion}'", "Give one; only fit compares several.")
    return attention._replace(fusion=kinds[0] if kinds else None, activation=activation)


def _locator(
    prefix: Annotated[
        str | None,
        option("Weights", "--prefix", metavar="TEXT", help="Which block of a checkpoint, by the end of its name."),
    ] = None,
    rename: Annotated[
        Texts,
        option("Weights", "--rename", metavar="OLD=NEW", help="Replace a part of the checkpoint's names; repeatable."),
    ] = None,
) -> Locator:
    renames = [text.partition("=") for text in rename or ()]
    for old, sign, _ in renames:
        if not (old and sign):
            raise UsageError(f"--rename can't be '{old}{sign}'", "Give OLD=NEW, as in cross.=attention.")
    return Locator(prefix, [(old, new) for old, _, new in renames])


Designed = Annotated[Design, Group(_design)]
Located = Annotated[Locator, Group(_locator)]
HIDDEN_DIM = option(
    "Weights", "--hidden-dim", min=1, max=limits.HIDDEN_WIDTH, metavar="H", help="The hidden width of new weights."
)
SEED = option("Weights", "--seed", min=0, max=2**32 - 1, metavar="N", help="The seed of new weights; 0 by default.")
