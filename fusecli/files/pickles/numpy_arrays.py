"""The arrays and scalars that NumPy's pickles describe. NumPy itself is only ever given plain element types."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusecli.base import dtypes
from fusecli.files.pickles.records import Record, bytes_of, counts_of, span_of
from fusecli.files.pickles.spans import LongText, Span, report_damage
from fusecli.files.pickles.torch_tensors import unsupported
from fusecli.files.stores import DeferredStore, Store
from fusecli.files.tensors import Tensor, TextTensor, row_major_strides

_KIND_NAMES = {"f": "float", "i": "int", "u": "uint", "c": "complex", "V": "void"}


class ObjectArray(NamedTuple):
    shape: tuple[int, ...]
    items: list[object]  # in row-major order, whatever the array's was


class _Element(NamedTuple):
    dtype: dtypes.DType
    itemsize: int
    code: str  # for NumPy, with the byte order


def _element(record: Record) -> _Element:
    code, (_, order, _, fields) = record.arguments[0], record.state[:4]
    order = ">" if order == ">" else "<"
    if isinstance(code, Record):  # a type of ml_dtypes
        dtype = dtypes.from_common_name(code.name.rpartition(".")[2])
        return _Element(dtype, dtype.itemsize, order + dtype.storage)
    kind, count = code[0], int(code[1:])
    if fields:
        return _Element(unsupported("structured").dtype, 0, "")
    if kind in "SU":
        return _Element(dtypes.TEXT, counts_of([count * 4 if kind == "U" else count])[0], f"{order}{kind}{count}")
    dtype = dtypes.BOOL if code == "b1" else dtypes.from_common_name(f"{_KIND_NAMES.get(kind, kind)}{8 * count}")
    return _Element(dtype, dtype.itemsize, order + dtype.storage)


def _reconstruct(record: Record, path: str) -> Tensor | ObjectArray:
    if record.state is None:
        return unsupported("unfilled array")
    shape, element, column_major, data = record.state[-4:]
    shape = counts_of(shape)
    if isinstance(data, list):
        if len(data) != math.prod(shape):
            raise ValueError(f"an array of shape {shape} holds {len(data):,} objects")
        return ObjectArray(shape, data)
    return _array(data, _element(element), shape, bool(column_major), path)


def _from_buffer(record: Record, path: str) -> Tensor:
    data, element, shape, order, *axes = record.arguments
    array = _array(data, _element(element), counts_of(shape), order == "F", path)
    if order != "K" or array.dtype == dtypes.TEXT:
        return array
    if sorted(permutation := counts_of(axes[0])) != list(range(len(array.shape))):
        raise ValueError("an array's axes are not a permutation")
    return array.transpose(permutation)


def _array(data: Any, element: _Element, shape: tuple[int, ...], column_major: bool, path: str) -> Tensor:
    is_text = element.dtype == dtypes.TEXT
    if element.dtype.kind in ("unsupported", "object"):
        return Tensor(element.dtype, shape)
    if is_text and (len(shape) > 1 or not element.itemsize):
        return Tensor(dtypes.OBJECT, shape)

    def checked() -> Span:
        with report_damage(path):
            span = span_of(data)
            if span.size != math.prod(shape) * element.itemsize:
                raise ValueError(f"an array of shape {shape} has {span.size:,} bytes")
            return span

    def utf8() -> np.ndarray:
        with report_damage(path):
            texts = np.frombuffer(checked().read(), element.code)
            return texts if texts.dtype.kind == "S" else np.strings.encode(texts, "utf-8", "surrogateescape")

    store: Store
    if isinstance(data, Record) and data.arguments and isinstance(text := data.arguments[0], LongText):
        # Decoding is slow, so it waits. UTF-8 takes one or two bytes for each of the array's.
        if not text.size / 2 <= math.prod(shape) * element.itemsize <= text.size:
            raise ValueError(f"an array of shape {shape} has too few or too many bytes")
        store, address = DeferredStore(lambda: checked().store), 0
    else:
        span = checked()
        store, address = span.store, span.address
    if is_text:
        return TextTensor(shape, utf8)
    strides = row_major_strides(shape[::-1], element.itemsize)[::-1] if column_major else None
    return Tensor(element.dtype, shape, store, address, strides, element.code[0] == ">")


def _scalar(record: Record, path: str) -> object:
    element, data = _element(record.arguments[0]), record.arguments[1]
    if element.dtype.kind in ("unsupported", "object") or isinstance(record.arguments[0].arguments[0], Record):
        return _array(data, element, (), False, path)
    if not element.itemsize:
        return ""
    data = bytes_of(data)
    (value,) = np.frombuffer(data.read() if isinstance(data, Span) else data, element.code)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return str(value) if isinstance(value, str) else value


REBUILDERS: dict[str, Callable[[Record, str], object]] = {
    "numpy._core.multiarray._reconstruct": _reconstruct,
    "numpy._core.numeric._frombuffer": _from_buffer,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy.ma.core._mareconstruct": lambda record, _: unsupported("masked array", record.state[1]),
    "numpy.ndarray": lambda *_: unsupported("unfilled array"),
}
