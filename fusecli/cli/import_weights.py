"""fusecli import-weights"""

from typing import Annotated

import typer

from fusecli.base.errors import blame_file
from fusecli.cli.options import Force, Report, Texts, option, split_names
from fusecli.cli.weight_options import Designed, Located
from fusecli.cli.weights_report import show_model
from fusecli.fusion.pairing import imported
from fusecli.fusion.storage import check_weights_name, check_weights_target, load_checkpoint, save_model

EXAMPLE = "fusecli import-weights last.ckpt --features rgb,depth --query rgb --heads 4 -o fusion.weights.safetensors"


def command(
    *,
    source: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="A safetensors, sharded index, .pt or .ckpt file.")
    ],
    features: Annotated[
        Texts, option("Fusion", "--features", metavar="A,B,C", help="The features' names, in training order.")
    ] = None,
    design: Designed,
    locator: Located,
    path: Annotated[str, option("Output", "-o", "--output", metavar="FILE", help="The safetensors file to write.")],
    force: Force = False,
    reporting: Report,
) -> None:
    """Save a checkpoint's fusion block with its settings, so that fuse needs no other flag."""
    check_weights_name(path)
    checkpoint, files = load_checkpoint(source, locator._replace(fusion=design.fusion))
    names = features or []
    is_one_flag_each = len(names) == len(checkpoint.weights.widths) > 1  # so commas belong to the names
    with blame_file(source):
        checkpoint.check(design)
        model = imported(checkpoint, design, names if is_one_flag_each else split_names(names))
    check_weights_target(path, model, force, files)
    save_model(model, path)
    show_model(model, path, reporting, {"input": source})
