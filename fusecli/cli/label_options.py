"""The options that name a target and a split, shared by probe and fit."""

from typing import Annotated, Literal

from fusecli.cli.command import Group
from fusecli.cli.options import option
from fusecli.learning.corpus import Labelling

_PANEL = "Target and split"


def _labelling(
    target: Annotated[
        str, option(_PANEL, "--target", metavar="NAME", help="Classes (integers or text), or values to regress.")
    ],
    task: Annotated[
        Literal["classify", "regress"] | None,
        option(_PANEL, "--task", metavar="classify|regress", help="By default, floating point is regressed."),
    ] = None,
    split: Annotated[
        str | None,
        option(
            _PANEL,
            "--split",
            metavar="NAME|last|random",
            help="Which rows are held out: a column of train, val and test. By default, contiguous ones of each class.",
        ),
    ] = None,
    groups: Annotated[
        str | None,
        option(
            _PANEL, "--groups", metavar="NAME", help="Rows of one episode, patient or speaker are held out together."
        ),
    ] = None,
    seed: Annotated[
        int, option(_PANEL, "--seed", min=0, max=2**32 - 1, metavar="N", help="The seed of all that is random.")
    ] = 0,
) -> Labelling:
    return Labelling(target, task, split, groups, seed)


Labelled = Annotated[Labelling, Group(_labelling)]
