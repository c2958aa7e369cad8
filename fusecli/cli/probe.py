"""fusecli probe"""

from contextlib import ExitStack
from typing import Annotated

from fusecli.aggregate.modes import POOLINGS
from fusecli.aggregate.recipe import Recipe, parse_modes
from fusecli.base.errors import UsageError
from fusecli.base.signals import in_any_case
from fusecli.base.text import counted, listed, shell_words
from fusecli.batch.discovery import find_inputs
from fusecli.cli.command import Group
from fusecli.cli.console import Cell, Printer, print_json
from fusecli.cli.label_options import Labelled
from fusecli.cli.options import Force, Report, Threads, option
from fusecli.cli.probe_command import aggregate_command, best_to_aggregate
from fusecli.cli.progress import Bar
from fusecli.cli.reading_options import Read
from fusecli.cli.report import masks_text
from fusecli.cli.score_report import baseline_text, score_cell
from fusecli.files.pictures import check_picture_name, check_picture_target
from fusecli.learning import probe_plot
from fusecli.learning.probe import Candidate, Probe, Probed

EXAMPLE = "fusecli probe states.safetensors --layout LBTD --target labels --plot layers.png"
_PANEL = "Candidates"
_MOST_SHOWN, _BAR_CELLS = 12, 20


def _recipe(
    mode: Annotated[
        str, option(_PANEL, "-m", "--mode", metavar="MODE[,MODE]", help="The poolings to try.")
    ] = "last,first,average,max",
    skip: Annotated[
        int, option(_PANEL, "--skip", min=0, max=10**9, metavar="N", help="Leave out each row's first N steps.")
    ] = 0,
    skip_last: Annotated[
        int, option(_PANEL, "--skip-last", min=0, max=10**9, metavar="N", help="Leave out each row's last N steps.")
    ] = 0,
) -> Recipe:
    modes = tuple(dict.fromkeys(parse_modes(mode)))
    if others := [mode for mode in modes if mode not in POOLINGS]:
        raise UsageError(
            f"probe compares poolings, and {others[0]} isn't one", "Drop it; 2-D features are taken as they are."
        )
    return Recipe(modes, skip=skip, skip_last=skip_last)


def command(
    labelling: Labelled,
    recipe: Annotated[Recipe, Group(_recipe)],
    reading: Read,
    threads: Threads,
    reporting: Report,
    plot: Annotated[
        str | None, option("Output", "--plot", metavar="FILE", help="Draw the scores (.png or .svg).")
    ] = None,
    force: Force = False,
) -> None:
    """Find which features, under which pooling, predict a target best.

    Each is scored by a linear model on rows held out. The report ends with the aggregate command for the best.
    """
    if plot is not None:
        check_picture_name(plot)
    bar = Bar(1, not reporting.quiet)
    with ExitStack() as spools, in_any_case(bar.clear):
        found = find_inputs(reading.inputs, None, spools)
        probe = Probe(found, reading.selection, labelling, recipe, threads)
        if plot:
            check_picture_target(plot, probe_plot.TITLE, force, probe.corpus.files)
        probed = probe.run(lambda stage, share: bar.update(share, stage))
    if plot:
        probe_plot.draw(plot, probed, labelling.target)
    if (chosen := best_to_aggregate(probed, recipe)) is not probed.candidates[0]:
        probed.notes.append(f"the command is for the best that aggregate can give: {listed(chosen.features)}")
    pasted = shell_words(aggregate_command(chosen, probed, reading, recipe, labelling, found.batch))
    if reporting.json:
        candidates = [_as_json(one, probed.candidates[0]) for one in probed.candidates]
        facts = {"task": probed.task, "rows": probed.rows, "baseline": probed.baseline, "split": probed.split}
        print_json(facts | {"command": pasted, "candidates": candidates, "notes": probed.notes})
    elif not reporting.quiet:
        _show(Printer(), probed, labelling.target, plot, pasted)


def _as_json(candidate: Candidate, best: Candidate) -> dict[str, object]:
    value, error, worst_column = candidate.score
    fields = {"features": candidate.features, "mode": candidate.mode, "score": value, "error": error}
    fields["as_good_as_best"] = candidate.is_as_good_as(best)
    return fields if worst_column is None else fields | {"worst_column": worst_column}


def _show(to: Printer, probed: Probed, target: str, plot: str | None, pasted: str) -> None:
    best, classes = probed.candidates[0], f", {probed.classes:,} classes" if probed.classes else ""
    facts = f"{counted(probed.rows, 'row')}{classes}, {probed.split}"
    to.line((f"probe: {target}", "bold"), (f"  {facts}", "dim"), wrap=True)
    to.line()
    # The best ones, and below them what each feature adds to all the others.
    shown = [one for i, one in enumerate(probed.candidates) if i < _MOST_SHOWN or len(one.features) > 1]
    width = max(len(f"{value:.3f}") for value in (probed.baseline, *(one.score.value for one in shown)))
    heading: list[Cell] = [[(title, "dim")] for title in ("", "features", "mode", probed.measure, "")]
    meaning = baseline_text(has_classes=bool(probed.classes))
    baseline: list[Cell] = [[], [("baseline", "")], [], [(f"{probed.baseline:{width}.3f}", "")], [(meaning, "dim")]]
    to.table([heading, *(_row(to, one, probed, width) for one in shown), baseline])
    to.line()
    notes = ["* the best, and those within two standard errors of it"]
    if hidden := len(probed.candidates) - len(shown):
        notes.append(f"{counted(hidden, 'weaker candidate')} not shown; --json and --plot have all")
    if best.score.value - probed.baseline <= 3 * best.score.error:
        notes.append("the best is hardly above the baseline, so this ranking may be chance")
    for note in (*notes, *masks_text(probed.features), *probed.notes):
        to.line((f"  {note}", "dim"), wrap=True)
    to.line()
    if plot:
        to.line(("wrote ", "green"), (plot, "bold"))
    to.line((pasted, "bold green"))


def _row(to: Printer, candidate: Candidate, probed: Probed, score_width: int) -> list[Cell]:
    name = (
        f"all but {probed.label(candidate.left_out)}"
        if candidate.left_out
        else listed(map(probed.label, candidate.features))
    )
    if len(candidate.features) == len(probed.features) > 1:
        name = f"all {len(probed.features):,} together"
    is_good = candidate.is_as_good_as(probed.candidates[0])
    gain = max(0, candidate.score.value - probed.baseline) / (1 - probed.baseline or 1)
    bar = ("█" if to.has_unicode else "#") * round(_BAR_CELLS * gain)
    return [
        [("*" if is_good else "", "green")],
        [(name, "bold" if is_good else "")],
        [(candidate.mode, "")],
        score_cell(to, candidate.score, ".3f", "bold green" if is_good else "", score_width),
        [(bar, "green" if is_good else "dim")],
    ]
