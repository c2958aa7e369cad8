"""The aggregation modes and their options, and the shapes that they accept."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fusecli.base.errors import InputError, UsageError
from fusecli.base.text import listed, shape_text
from fusecli.rows.shapes import check_not_hollow, check_same_rows

POOLING_MODES = ("last", "first", "sum", "average", "weighted-mean", "sqrt-mean", "max", "concat")
MODES = (*POOLING_MODES, "flatten", "sequence", "none")
_ALIASES = {"auto": "last", "mean": "average", "avg": "average"}


def parse_modes(text: str) -> tuple[str, ...]:
    modes = tuple(_ALIASES.get(word, word) for word in (word.strip() for word in text.lower().split(",")))
    for mode in modes:
        if mode not in MODES:
            raise UsageError(f"unknown mode '{mode}'", f"The modes are auto, {', '.join(MODES)}.")
    return modes


@dataclass(frozen=True)
class Recipe:
    modes: tuple[str, ...] = ("last",)
    pad: bool = False
    normalize: bool = False
    normalize_each: bool = False
    skip: int = 0
    bidirectional: bool = False

    def __post_init__(self) -> None:
        alone = [mode for mode in self.modes if mode not in POOLING_MODES]
        if alone and len(self.modes) > 1:
            raise UsageError(f"{alone[0]} can't be joined with other modes", f"These can: {', '.join(POOLING_MODES)}.")
        if self.pad and self.modes != ("flatten",):
            raise UsageError(f"--pad is for --mode flatten, not {listed(self.modes)}", "Drop --pad.")
        if self.bidirectional and "last" not in self.modes:
            raise UsageError(f"--bidirectional is for --mode last, not {listed(self.modes)}", "Drop --bidirectional.")
        if self.skip < 0 or self.skip % 1 or (self.skip and self.modes == ("none",)):
            raise UsageError(f"--skip {self.skip} makes no sense with --mode {listed(self.modes)}", "Drop --skip.")

    @cached_property
    def keeps_steps(self) -> bool:
        return self.modes[0] in ("flatten", "sequence")

    @cached_property
    def reductions(self) -> frozenset[str]:
        """What must be gathered over all steps. The other modes need only a row's first or last one."""
        needs = {"sum": "sum", "average": "sum", "sqrt-mean": "sum", "weighted-mean": "ramp", "max": "max"}
        return frozenset(needs[mode] for mode in self.modes if mode in needs)

    @property
    def rank(self) -> int:
        return 2 if self.modes == ("none",) else 3

    def result_shape(self, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        """The result's shape, if scales of these shapes suit the recipe."""
        for name, shape in zip(names, shapes, strict=True):
            self._check_scale(name, shape)
        check_same_rows(names, shapes)
        rows, width = shapes[0][0], sum(shape[-1] for shape in shapes)
        needs_equal = "concat" in self.modes or (self.modes == ("flatten",) and not self.pad)
        if needs_equal and len({shape[1] for shape in shapes}) > 1:
            lengths = listed(f"{name} has {shape[1]} steps" for name, shape in zip(names, shapes, strict=True))
            mode, hint = "concat", "Use --mode last, which takes each scale's own last step."
            if self.keeps_steps:
                mode, hint = "flatten", "Add --pad to fill the shorter scales with zeros, or use --mode last."
            raise InputError(f"{mode} needs equal lengths, but {lengths}", hint)
        if not self.keeps_steps:
            return rows, width * len(self.modes)
        steps = max(shape[1] for shape in shapes)
        return (rows, steps * width) if self.modes == ("flatten",) else (rows, steps, width)

    def _check_scale(self, name: str, shape: Sequence[int]) -> None:
        if len(shape) != self.rank:
            axes = "(batch, units)" if self.rank == 2 else "(batch, time, units)"
            hint = {
                2: "Use --mode none to join tensors that are pooled already.",
                3: "Pool it with --mode last or average.",
            }
            raise InputError(
                f"--mode {listed(self.modes)} needs {axes}, but {name} is {shape_text(shape)}",
                hint.get(
                    len(shape), "Choose other tensors with --features; for CNN maps, give --layout channels-first."
                ),
            )
        check_not_hollow(name, shape)
        if self.bidirectional and shape[-1] % 2:
            raise InputError(
                f"--bidirectional needs even widths, but {name} has {shape[-1]} units",
                "Drop the flag if the model runs in one direction.",
            )
