"""Loading a torch file without running any of its code."""

import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from fusecli.base.errors import FileError
from fusecli.files.descriptor import path_of
from fusecli.files.formats import COPY_AGAIN
from fusecli.files.source import OpenFile

_RESAVE = "If you trust it, load it in Python and save its tensors with safetensors."
_MOST_STAND_INS = 1000


class StandIn:
    """Takes the place of a class or function that the file names, and does nothing but hold what it is given."""

    arguments: tuple[object, ...]
    state: object = None

    def __new__(cls, *arguments: object) -> Self:
        stand_in = super().__new__(cls)
        stand_in.arguments = arguments
        return stand_in

    def __setstate__(self, state: object) -> None:
        self.state = state


def _always(make: Callable[[], object]) -> type:
    """A stand-in that gives `make()`, whether it is called or instantiated."""
    return type("Always", (), {"__new__": lambda *_: make()})


def _numpy_globals() -> list[Any]:
    """What torch needs to load NumPy arrays, under NumPy 1's and NumPy 2's names."""
    rebuild = np.empty(0).__reduce__()[0]
    renamed = [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    return [*renamed, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in np.typecodes["All"]}]


def unpickle(file: OpenFile, *, zipped: bool, checkpoint: bool) -> object:
    """A checkpoint is mapped, since little of it is wanted; other files are read, with any NumPy arrays in them."""
    path = path_of(file.descriptor)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.serialization.safe_globals([] if checkpoint else _numpy_globals()),
        ):
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
            return _load(path, foreign, mmap=zipped and checkpoint)
    except MemoryError:
        raise
    except pickle.UnpicklingError as error:
        if culprit := re.search(r"GLOBAL (\S+) whose module", str(error)):
            raise FileError(f"it can't be loaded without running code ({culprit[1]})", _RESAVE) from error
        # A zip archive that opened is whole.
        raise FileError(
            f"{'' if zipped else 'truncated, or '}pickled in a way that can't be loaded safely", _RESAVE
        ) from error
    except Exception as error:  # torch raises many types on damaged input
        detail = str(error).partition("\n")[0][:160] or type(error).__name__
        raise FileError(f"truncated or damaged ({detail})", COPY_AGAIN) from error


def _load(path: str, foreign: list[str], mmap: bool) -> object:
    """torch's refusals show what to stand in for next, so it is asked again while they do."""
    special = {"builtins.getattr": _always(lambda: StandIn)}  # which fetches a class that is nested in another
    while len(foreign) <= _MOST_STAND_INS:
        stand_ins = [
            (special.get(name) or type(f"StandIn{i}_", (StandIn,), {}), name) for i, name in enumerate(foreign)
        ]
        try:
            with torch.serialization.safe_globals([StandIn, *stand_ins]):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError as error:
            unfilled = re.search(r"Can only (SETITEM|append|extend).*StandIn(\d+)_", str(error))
            unlisted = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if unfilled:  # torch fills only real dicts and lists, and this stood in for a subclass of one
                special[foreign[int(unfilled[2])]] = _always(OrderedDict if unfilled[1] == "SETITEM" else list)
            elif unlisted and (name := unlisted[1] if "." in unlisted[1] else f"builtins.{unlisted[1]}") not in foreign:
                foreign.append(name)  # only zipped files list their classes beforehand
            else:
                raise
    raise pickle.UnpicklingError
