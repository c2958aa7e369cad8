"""Arrow arrays from tensors, texts and NumPy arrays.

They are built from buffers because pa.array and pa.scalar import pandas, as does giving a Python value to a
function of pyarrow.compute in place of an array.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from fusecli.base.dtypes import F16, DType
from fusecli.base.minifloats import decode
from fusecli.files.tensors import RaggedTensor, Tensor, TextTensor


def number_array(values: np.ndarray) -> pa.Array:
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values.ravel()
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [None, pa.py_buffer(data)])


def text_array(texts: Iterable[str]) -> pa.Array:
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)


def _encoded_array(texts: np.ndarray) -> pa.Array:
    """From NumPy's bytes type."""
    letters, lengths = np.ascontiguousarray(texts)[:, None].view("u1"), np.strings.str_len(texts)
    if letters.max(initial=0) >= 128:  # a file's name may not be UTF-8
        return text_array(text.decode(errors="replace") for text in texts.tolist())
    offsets, data = np.concatenate([[0], lengths]).cumsum(), letters[np.arange(texts.itemsize) < lengths[:, None]]
    return pa.Array.from_buffers(pa.large_string(), len(texts), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def list_array(items: pa.Array, lengths: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(number_array(np.concatenate([[0], lengths]).cumsum(dtype="i4")), items)


def text_bytes(texts: pa.Array) -> pa.Buffer:
    """The bytes of large strings, end to end."""
    _, offsets, data = texts.buffers()
    start, stop = np.frombuffer(offsets, "i8")[[texts.offset, texts.offset + len(texts)]]
    return data[start:stop]


def read_rows(tensor: Tensor, rows: slice) -> pa.Array:
    """Some rows of a tensor, with a level of lists for each further axis."""
    if isinstance(tensor, TextTensor):
        return _encoded_array(tensor.values()[rows])
    if not isinstance(tensor, RaggedTensor):
        return _nested(tensor.read((rows, *(slice(0, length) for length in tensor.shape[1:]))), tensor.dtype)
    addresses, steps = tensor.locate(np.arange(rows.start, rows.stop))
    stored = np.empty((steps.sum(), *tensor.shape[2:]), tensor.dtype.storage)
    tensor.gather(addresses, stored.reshape(-1), steps.astype("i8") * stored.strides[0])
    return list_array(_nested(stored, tensor.dtype), steps)


def _nested(stored: np.ndarray, dtype: DType) -> pa.Array:
    array = number_array(stored.ravel() if dtype == F16 else decode(stored.ravel(), dtype))
    for axis in reversed(range(1, stored.ndim)):
        if length := stored.shape[axis]:
            array = pa.FixedSizeListArray.from_arrays(array, length)
        else:  # Arrow can't read lists of fixed size 0 back from Parquet
            array = list_array(array, np.zeros(stored.shape[:axis], "i4"))
    return array
