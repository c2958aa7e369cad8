"""The options of an aggregation, and the shapes that they accept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fusecli.aggregate.modes import MODES, POOLINGS
from fusecli.base.errors import InputError, UsageError
from fusecli.base.text import listed, shape_text
from fusecli.rows.feature import check_no_empty_axis
from fusecli.rows.zero_padding import BOTH_ENDS, Ends

COMBINATIONS = ("concat", "mean", "sum", "stack", "steps")
_ALIASES = {"auto": "last", "mean": "average", "avg": "average"}


def parse_modes(text: str) -> tuple[str, ...]:
    modes = tuple(_ALIASES.get(word, word) for word in (word.strip() for word in text.lower().split(",")))
    for mode in modes:
        if mode not in MODES:
            raise UsageError(f"unknown mode '{mode}'", f"The modes are auto, {', '.join(MODES)}.")
    return modes


def parse_combination(text: str) -> str | tuple[float, ...]:
    """One of the names, or a weight for each scale."""
    name = text.strip().lower().replace("average", "mean")
    if name in COMBINATIONS:
        return name
    try:
        weights = tuple(map(float, text.split(",")))
    except ValueError:
        weights = (math.nan,)
    if not all(map(math.isfinite, weights)):
        hint = f"Give one of {', '.join(COMBINATIONS)}, or a weight for each scale, such as 0.2,0.3,0.5."
        raise UsageError(f"'{text}' is no way to combine scales", hint)
    return weights


@dataclass(frozen=True)
class Recipe:
    modes: tuple[str, ...] = ("last",)
    pad: bool = False
    normalize: bool = False
    normalize_each: bool = False
    skip: int = 0
    bidirectional: bool = False
    skip_last: int = 0
    truncate: int | None = None
    combine: str | tuple[float, ...] = "concat"
    segments: str | None = None  # the name of their ids

    def __post_init__(self) -> None:
        if (alone := [mode for mode in self.modes if mode not in POOLINGS]) and len(self.modes) > 1:
            raise UsageError(f"{alone[0]} can't be joined with other modes", f"These can: {', '.join(POOLINGS)}.")
        for flag, number, lowest in (
            ("--skip", self.skip, 0),
            ("--skip-last", self.skip_last, 0),
            ("--truncate", self.truncate, 1),
        ):
            if number is not None and (number < lowest or number % 1):
                raise UsageError(
                    f"{flag} {number} isn't a whole number from {lowest} on", f"Drop {flag} or correct it."
                )
        mode, is_pooled_already = f"--mode {','.join(self.modes)}", self.rank == 2
        if self.pad and self.modes != ("flatten",):
            raise UsageError(f"--pad is for --mode flatten, and not for {mode}", "Drop --pad.")
        for flag, other, clash in (
            ("--bidirectional", mode, self.bidirectional and "last" not in self.modes),
            ("--bidirectional", "--truncate", self.bidirectional and self.truncate),
            ("--skip", mode, self.skip and is_pooled_already),
            ("--skip-last", mode, self.skip_last and is_pooled_already),
            ("--segments", mode, self.segments is not None and alone),
            ("--segments", "--combine steps", self.segments is not None and self.combine == "steps"),
            ("--combine steps", mode, self.combine == "steps" and is_pooled_already),
            ("--combine stack", mode, self.combine == "stack" and self.keeps_steps),
            # The scales are mixed before they are pooled, so they have no parts of their own.
            ("--normalize-each", "mixing the scales", self.normalize_each and self.mixes and not is_pooled_already),
        ):
            if clash:
                raise UsageError(f"{flag} doesn't go with {other}", f"Drop {flag}, or change the other.")

    @cached_property
    def keeps_steps(self) -> bool:
        return self.modes[0] in ("flatten", "sequence")

    @property
    def rank(self) -> int:
        return 2 if self.modes == ("none",) else 3

    @cached_property
    def totals(self) -> frozenset[str]:
        return frozenset(name for mode in self.modes if mode in POOLINGS for name in POOLINGS[mode].totals)

    @cached_property
    def reduction(self) -> str | None:
        """The total, sum or max, that is all the modes need of the stored steps. A lone step is its own sum."""
        if self.keeps_steps or self.rank == 2 or self.truncate or self.combine == "steps" or self.mixes_steps:
            return None
        if all(POOLINGS[mode].totals == {"max"} for mode in self.modes):
            return "max"
        return "sum" if self.totals <= {"sum"} else None

    @property
    def only_sums(self) -> bool:
        return self.reduction == "sum" and all(POOLINGS[mode].totals for mode in self.modes)

    @cached_property
    def ends(self) -> Ends:
        """Of a row, at which padding with zeros would change the result."""
        wanted = {end for mode in self.modes for end in (POOLINGS[mode].ends if mode in POOLINGS else BOTH_ENDS)}
        if self.bidirectional or (self.skip and self.modes != ("last",)):
            wanted.add("begins")
        if self.skip_last and self.modes not in (("first",), ("cls",)):
            wanted.add("ends")
        return tuple(end for end in BOTH_ENDS if end in wanted)

    @cached_property
    def mixes(self) -> bool:
        return self.combine not in ("concat", "stack", "steps")

    @cached_property
    def mixes_steps(self) -> bool:
        """Linear modes give the same if the pooled scales are mixed, which is less work and needs no common steps."""
        return self.mixes and (self.keeps_steps or any(not POOLINGS[m].is_linear for m in self.modes if m in POOLINGS))

    def mixing_weights(self, scales: int) -> Sequence[float]:
        if isinstance(self.combine, tuple):
            return self.combine
        return [1 / scales if self.combine == "mean" else 1] * scales

    def part_widths(self, widths: Sequence[int]) -> list[int]:
        """Of the parts that one mode's result has."""
        truncated = [min(width, self.truncate or width) for width in widths]
        return truncated if self.combine in ("concat", "stack") else truncated[:1]

    def check_scales(self, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> None:
        for name, shape in zip(names, shapes, strict=True):
            if not (len(shape) == 2 and self.passes_pooled and any(len(other) == 3 for other in shapes)):
                self._check_scale(name, shape)
        if isinstance(self.combine, tuple) and len(self.combine) != len(names):
            raise InputError(
                f"--combine has {len(self.combine)} weights for the {len(names)} scales ({listed(names)})",
                "Give one weight for each scale.",
            )
        if self.combine != "concat" and len({min(shape[-1], self.truncate or shape[-1]) for shape in shapes}) > 1:
            widths = listed(f"{name} has {shape[-1]} units" for name, shape in zip(names, shapes, strict=True))
            raise InputError(f"scales must agree in width to be combined so, but {widths}", "Use --combine concat.")
        needs_equal = "concat" in self.modes or (self.modes == ("flatten",) and not self.pad)
        if needs_equal and self.combine != "steps" and len({shape[1] for shape in shapes}) > 1:
            lengths = listed(f"{name} has {shape[1]} steps" for name, shape in zip(names, shapes, strict=True))
            mode, hint = "concat", "Use --mode last, which takes each scale's own last step."
            if self.keeps_steps:
                mode, hint = "flatten", "Add --pad to fill the shorter scales with zeros, or use --mode last."
            raise InputError(f"{mode} needs equal lengths, but {lengths}", hint)

    @property
    def passes_pooled(self) -> bool:
        """Whether a pooled feature beside others can count as one step, and come out as it is."""
        is_plain = not (self.skip or self.skip_last or self.segments or self.bidirectional or self.combine == "steps")
        return is_plain and all(mode in POOLINGS and mode not in ("std", "concat") for mode in self.modes)

    def _check_scale(self, name: str, shape: Sequence[int]) -> None:
        if len(shape) != self.rank:
            axes = "(batch, units)" if self.rank == 2 else "(batch, time, units)"
            hints = {
                2: "If its rows are samples that are pooled already, use --mode none. "
                "If they are the steps of one sample, give --layout TD and a pooling --mode such as average. "
                "If they are all rows' steps, end to end, give --offsets or --lengths.",
                3: "Pool it with --mode last or another mode.",
            }
            other = "Choose other tensors with --features; for CNN maps, give --layout channels-first."
            cause = f"--mode {','.join(self.modes)} needs {axes}, but {name} is {shape_text(shape)}"
            raise InputError(cause, hints.get(len(shape), other))
        check_no_empty_axis(name, shape)
        if self.bidirectional and shape[-1] % 2:
            raise InputError(
                f"--bidirectional needs even widths, but {name} has {shape[-1]} units",
                "Drop it if the model runs in one direction.",
            )

    def record(self) -> dict[str, object]:
        """Options that version 1 of the format didn't begin with are recorded only where they are used."""
        options = {name: getattr(self, name) for name in self.__dataclass_fields__}
        later = {"skip_last": 0, "truncate": None, "combine": "concat", "segments": None}
        return {name: value for name, value in options.items() if name not in later or value != later[name]}
