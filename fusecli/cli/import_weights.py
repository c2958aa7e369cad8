"""fusecli import-weights"""

from dataclasses import replace
from typing import Annotated

import typer

from fusecli.base.errors import InputError, blame_file
from fusecli.base.text import listed
from fusecli.cli.options import Force, Report, Texts, option
from fusecli.cli.weight_options import Design, Prefix
from fusecli.cli.weights_report import show_weights
from fusecli.fusion.pairing import check_positions, query_position
from fusecli.fusion.storage import check_weights_name, check_weights_target, save_weights

EXAMPLE = "fusecli import-weights last.ckpt --features rgb,depth --query rgb --heads 4 -o fusion.weights.safetensors"


def command(
    checkpoint: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="A safetensors, sharded index, .pt or .ckpt file.")
    ],
    path: Annotated[str, option("Output", "-o", "--output", metavar="FILE", help="The safetensors file to write.")],
    design: Design,
    reporting: Report,
    features: Annotated[
        Texts, option("Fusion", "--features", metavar="A,B,C", help="The features' names, in training order.")
    ] = None,
    prefix: Prefix = None,
    force: Force = False,
) -> None:
    """Save a checkpoint's fusion block with its settings, so that fuse needs no other flag."""
    check_weights_name(path)
    weights, files = design.load(checkpoint, prefix)
    names = _names(features, len(weights.widths)) or weights.features or ()
    with blame_file(checkpoint):
        if len(set(names)) != len(weights.widths) or len(names) != len(weights.widths):
            raise InputError(
                f"the weights take features of widths {listed(weights.widths)}, "
                f"and the names given are {listed(names)}",
                "Give --features with a different name for each, in that order.",
            )
        check_positions(weights, names, [[name] for name in weights.features or ()])
        query = query_position(design.query, names, weights.query)
    residual = weights.residual if design.residual is None else design.residual
    weights = replace(weights, features=names, query=query, residual=residual)
    check_weights_target(path, weights, force, files)
    save_weights(weights, path)
    show_weights(weights, path, reporting, {"input": checkpoint})


def _names(texts: Texts, wanted: int) -> tuple[str, ...]:
    """With one flag for each feature, commas belong to the names."""
    if texts and len(texts) == wanted > 1:
        return tuple(texts)
    return tuple(name.strip() for text in texts or () for name in text.split(",") if name.strip())
