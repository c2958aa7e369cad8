"""What an object of a class that we don't have holds, judged by how it was pickled."""

from typing import Any

from fusecli.base.errors import FileError
from fusecli.files.pickles.records import DICT, STORAGE, Record
from fusecli.files.pickles.torch_tensors import unsupported
from fusecli.files.tensors import Tensor

Pairs = list[tuple[Any, Any]]

_UNREADABLE_VECTORS = (STORAGE, "torch.storage._load_from_bytes", "array.", "pandas.Series", "pandas.core.series.")
_UNREADABLE_ARRAYS = ("jax._src.array.", "scipy.sparse.")
_STATE_DICT_VERSIONS = "_metadata"
_USER_DICT_ATTRIBUTES = ("data", "encodings", "_encodings", "_n_sequences")  # all but the first are BatchEncoding's


def as_unreadable_array(record: Record) -> Tensor | None:
    library, _, name = record.name.rpartition(".")
    if library.startswith("pandas") and name == "DataFrame":
        raise FileError("it holds a pickled pandas DataFrame", "Save that as Parquet: frame.to_parquet(FILE).")
    if record.name.startswith(_UNREADABLE_VECTORS):
        return unsupported(record.name, (0,))
    return unsupported(record.name) if record.name.startswith(_UNREADABLE_ARRAYS) else None


def entries_of(record: Record) -> Pairs:
    """Those of a dict, or of any subclass."""
    if record.name in ("collections.OrderedDict", "collections.Counter") and record.arguments:
        given = record.arguments[0]  # Python 2's OrderedDict is made from a list of pairs
        return given.pairs if isinstance(given, Record) else given
    return record.pairs


def contents_of(record: Record) -> tuple[Pairs, list[object]]:
    """An object's attributes, and the values without a name that it is made from, such as a named tuple's."""
    state, unnamed = record.state, list(record.arguments)
    is_slotted = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], Record) and bool(state[1].pairs)
    attributes: Pairs = []
    for part in state if is_slotted else [state]:
        if isinstance(part, Record) and (part.pairs or part.name == DICT):
            attributes += [pair for pair in part.pairs if pair[0] != _STATE_DICT_VERSIONS]
        else:
            unnamed += part if isinstance(part, list | tuple) else [part]
    if attributes and all(key in _USER_DICT_ATTRIBUTES for key, _ in attributes):
        data = attributes[0][1]
        if isinstance(data, Record) and data.pairs:
            return data.pairs, []
    return attributes, [] if entries_of(record) is not record.pairs else unnamed
