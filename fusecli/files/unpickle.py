"""Loading a torch file without running any of its code."""

import pickle
import re
import warnings
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from fusecli.errors import FileError
from fusecli.files.descriptor import path_of
from fusecli.files.formats import COPY_AGAIN
from fusecli.files.source import OpenFile

_RESAVE = "If you trust it, load it in Python and save its tensors with safetensors."


class StandIn:
    """Takes the place of a class or function that the file names, and does nothing but hold the state it is given."""

    state: object = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def _container_stand_in(container: type) -> type:
    return type("Container", (), {"__new__": lambda *_: container()})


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
        if culprit := re.search(r"GLOBAL (\S+)", str(error)):
            raise FileError(f"it can't be loaded without running code ({culprit[1]})", _RESAVE) from error
        raise FileError("truncated, or pickled in a way that can't be loaded safely", _RESAVE) from error
    except Exception as error:  # torch raises many types on damaged input
        detail = str(error).partition("\n")[0][:160] or type(error).__name__
        raise FileError(f"truncated or damaged ({detail})", COPY_AGAIN) from error


def _load(path: str, foreign: list[str], mmap: bool) -> object:
    stand_ins = {name: type(f"StandIn{i}_", (StandIn,), {}) for i, name in enumerate(foreign)}
    while True:
        try:
            with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in stand_ins.items()]):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError as error:
            # torch fills only real dicts and lists. Its refusal shows which stand-in replaced a subclass of one.
            refused = re.search(r"Can only (SETITEM|append|extend).*StandIn(\d+)_", str(error))
            if not refused:
                raise
            stand_ins[foreign[int(refused[2])]] = _container_stand_in(OrderedDict if refused[1] == "SETITEM" else list)
