"""What is timed, and on which shapes. A case named `base:variant` has the shapes of `base`."""

import math
import random
from typing import NamedTuple


class Shapes(NamedTuple):
    rows: int
    features: tuple[tuple[int, ...], ...]  # each without its rows
    hidden: int = 0
    small_rows: int = 32
    files: int = 1

    def __str__(self) -> str:
        files = f"{self.files} files of " if self.files > 1 else ""
        features = ", ".join("x".join(map(str, (self.rows, *shape))) for shape in self.features)
        return files + features + (f", H {self.hidden}" if self.hidden else "")


# The large shapes, before `draw` varies them. Those bound by arithmetic or by their output have smaller inputs.
FAMILIES = {
    "scales": Shapes(2000, ((256, 128), (128, 128), (64, 128))),
    "equal": Shapes(2400, ((128, 192), (128, 112), (128, 64))),
    "vectors": Shapes(64_000, ((768,), (512,), (512,))),
    "many": Shapes(128, ((10, 64), (6, 64), (2, 64)), files=700),
    "pooled": Shapes(64_000, ((768,), (512,), (512,)), 256),
    "pair": Shapes(140_000, ((384,), (384,)), 512),
    "tokens": Shapes(480, ((196, 384), (160, 768)), 256),
    "long": Shapes(4, ((4096, 256), (4096, 256)), 256, small_rows=2),
    "probe": Shapes(1100, ((1, 384), (256, 384)), 512),
    "narrow": Shapes(2048, ((32, 64), (64, 32)), 512),
    "frames": Shapes(320, ((8, 48, 384), (8, 32, 768)), 256, small_rows=8),
    "many-tokens": Shapes(32, ((10, 128), (20, 192)), 64, files=700),
    "training": Shapes(10_000, ((16, 192), (24, 320)), 64, small_rows=1000),
}


def draw(family: str, size: str, scale: float, seed: int) -> Shapes:
    """Shapes near the family's, with about as many values. Axes that were equal stay so, and all stay even."""
    usual, chance, small = FAMILIES[family], random.Random(f"{seed} {family} {size}"), size == "small"
    axes = sorted({axis for shape in usual.features for axis in shape} - {1})
    drawn = {axis: 2 * math.ceil(axis * chance.uniform(0.8, 1.2) / (12 if small else 2)) for axis in axes}
    features = tuple(tuple(drawn.get(axis, 1) for axis in shape) for shape in usual.features)
    growth = sum(map(math.prod, features)) / sum(map(math.prod, usual.features))
    rows = max(1, round((usual.small_rows if small else usual.rows / growth) * chance.uniform(0.85, 1.15)))
    files = min(usual.files, 8) if small else usual.files
    hidden = min(usual.hidden, 64) if small else usual.hidden
    return Shapes(max(2, round(rows * scale)), features, hidden, files=files)


class Data(NamedTuple):
    """How the features x0, x1... are stored."""

    family: str
    dtype: str = "float32"
    layout: str = "batch-first"
    padding: str = ""  # mask, lengths, or nan: a mask, with NaN under it
    format: str = "safetensors"  # or index, npy, fortran, npz, pt, or split: a file for each feature
    steep: bool = False  # weights that give nearly all attention to one key


class Case(NamedTuple):
    name: str
    data: Data
    # What both programs are given after the command and the inputs. For the Python API, a key of api.CALLS.
    flags: str = ""
    command: str = "aggregate"  # a command of fusecli, or forward or backward for the Python API
    piped: bool = False


def _aggregate(name: str, flags: str = "", family: str = "scales", **storage: str) -> Case:
    return Case(name, Data(family, **storage), f"--mode {name.partition(':')[0]} {flags}")


def _fuse(name: str, flags: str = "", steep: bool = False, **storage: str) -> Case:
    data = Data(name.partition(":")[0], steep=steep, **storage)
    return Case(f"fuse-{name}", data, f"--weights fusion.weights.safetensors {flags}", "fuse")


_POOLING = ("last", "first", "sum", "average", "max", "weighted-mean", "sqrt-mean", "average,max,last")
_LAYOUTS = ("time-first", "channels-first", "channels-last")
_DTYPES = ("float64", "float16", "bfloat16")
_CALLS = {
    "last": Data("scales"),
    "average": Data("scales"),
    "average:mask": Data("scales", padding="mask"),
    "average:mask-float16": Data("scales", "float16", padding="mask"),
    "average:normalize": Data("scales"),
    "max": Data("scales"),
    "max:mask": Data("scales", padding="mask"),
    "std": Data("scales"),
    "none-normalize": Data("vectors"),
    "flatten": Data("equal"),
    "fusion-pooled": Data("pooled"),
    "fusion-tokens": Data("tokens"),
    "fusion-tokens:mask": Data("tokens", padding="mask"),
}

CASES = [
    *(_aggregate(mode) for mode in (*_POOLING, "sequence")),
    *(_aggregate(mode, family="equal") for mode in ("concat", "flatten")),
    _aggregate("none", family="vectors"),
    Case("flatten-pad", Data("scales"), "--mode flatten --pad"),
    _aggregate("last:bidirectional", "--bidirectional"),
    _aggregate("average:normalize", "--normalize"),
    _aggregate("average:normalize-each", "--normalize-each"),
    _aggregate("sequence:normalize", "--normalize"),
    _aggregate("average:skip", "--skip 1"),
    *(_aggregate(f"{mode}:mask", padding="mask") for mode in ("last", "average", "max", "weighted-mean", "sequence")),
    *(_aggregate(f"{mode}:lengths", padding="lengths") for mode in ("last", "average")),
    _aggregate("average:nan-padding", padding="nan"),
    *(_aggregate(f"{mode}:{to}", f"--layout {to}", layout=to) for mode in ("average", "last") for to in _LAYOUTS),
    *(_aggregate(f"average:from-{dtype}", dtype=dtype) for dtype in (*_DTYPES, "float8_e4m3fn", "float8_e5m2")),
    *(_aggregate(f"sequence:to-{dtype}", f"--dtype {dtype}") for dtype in _DTYPES),
    *(_aggregate(f"average:{kind}", format=kind) for kind in ("index", "npz", "pt")),
    *(_aggregate(f"average:{kind}", "--join", format=kind) for kind in ("npy", "fortran")),
    _aggregate("average:join", "--join", format="split"),
    _aggregate("average:pipes")._replace(piped=True),
    _aggregate("sequence:pipes")._replace(piped=True),
    Case("many", Data("many"), "--mode average"),
    Case("many:merge", Data("many"), "--mode average --merge"),
    *(_fuse(family) for family in ("pooled", "pair", "tokens", "long", "probe", "narrow", "frames", "many-tokens")),
    *(_fuse(f"{family}:mask", padding="mask") for family in ("tokens", "long", "probe")),
    _fuse("tokens:nan-padding", padding="nan"),
    *(_fuse(f"{family}:steep", steep=True) for family in ("tokens", "long")),
    *(_fuse(f"{family}:attention", "--attention") for family in ("pooled", "tokens", "probe")),
    *(_fuse(f"tokens:{to}", f"--layout {to}", layout=to) for to in _LAYOUTS),
    *(_fuse(f"tokens:from-{dtype}", dtype=dtype) for dtype in _DTYPES),
    Case("inspect-stats", Data("scales"), "--stats --json", "inspect"),
    Case("fit", Data("training"), "--target labels --hidden-dim 64 --epochs 3 --json", "fit"),
    *(Case(f"api-{way}-{call}", data, call, way) for way in ("forward", "backward") for call, data in _CALLS.items()),
]
