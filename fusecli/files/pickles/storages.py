"""Where torch's storages keep their bytes: in a zip archive's members, or after the pickles of the legacy format."""

from collections.abc import Callable
from typing import Any

from fusecli.base import dtypes
from fusecli.files.pickles.records import STORAGE, Record, counts_of, span_of, unpickle
from fusecli.files.pickles.spans import Span

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_ELEMENT_NAMES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "ComplexFloat": "complex64",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool",
    "Untyped": "uint8", "QInt32": "int32", "QInt8": "int8", "QUInt8": "uint8", "QUInt4x2": "uint8", "QUInt2x4": "uint8",
}  # fmt: skip
STORAGE_DTYPES = {f"{kind}Storage": dtypes.from_common_name(name) for kind, name in _ELEMENT_NAMES.items()}
STORAGE_DTYPES["ComplexDoubleStorage"] = dtypes.from_common_name("complex128")._replace(bits=128)


class Storages:
    """Those of one file. `find` gives the bytes under a key."""

    def __init__(self, find: Callable[[str], Span | None], big_endian: bool = False) -> None:
        self._find, self.big_endian = find, big_endian
        self._by_key: dict[str, Span | None] = {}
        self._embedded: dict[int, tuple[dtypes.DType, Span]] = {}

    def locate(self, storage: Record) -> tuple[dtypes.DType, Span]:
        if storage.name == "torch.storage._load_from_bytes":
            return self._locate_embedded(storage.arguments[0])
        dtype, key, count = _describe(storage)
        if key not in self._by_key:
            self._by_key[key] = self._find(key)
        span = self._by_key[key]
        if span is None or span.size != count * dtype.itemsize:
            raise ValueError(f"the bytes of storage {key} are missing, or not as many as it says")
        if len(storage.arguments) > 5 and (view := storage.arguments[5]):  # torch 0.4 and before
            offset, count = counts_of(view[1:])
            span = span.part(offset * dtype.itemsize, count * dtype.itemsize)
        return dtype, span

    def _locate_embedded(self, saved: Any) -> tuple[dtypes.DType, Span]:
        """`pickle.dump` saves a storage as the bytes of a whole file in the legacy format."""
        identity = id(saved.arguments[0] if isinstance(saved, Record) else saved)
        if identity not in self._embedded:
            storage, storages = load_legacy(span_of(saved))
            _describe(storage)
            self._embedded[identity] = storages.locate(storage)
        return self._embedded[identity]


def _describe(storage: Record) -> tuple[dtypes.DType, str, int]:
    if storage.name == STORAGE:
        _, kind, key, _device, count = storage.arguments[:5]
        if type(key) is str and type(count) is int and count >= 0:
            return STORAGE_DTYPES[kind.name.rpartition(".")[2]], key, count
    raise ValueError("a tensor has no storage")


def load_legacy(span: Span) -> tuple[Any, Storages]:
    """Five pickles are followed by each storage's count of elements and its bytes, which are always little-endian."""
    magic_number, _, at = unpickle(span)
    if magic_number != _MAGIC_NUMBER:
        raise ValueError("it lacks torch's magic number")
    _version, _, at = unpickle(span, at)
    _system, _, at = unpickle(span, at)
    content, storages, at = unpickle(span, at)
    keys, _, at = unpickle(span, at)
    described = {key: (dtype, count) for dtype, key, count in map(_describe, reversed(storages))}
    spans = {}
    for key in keys:
        if type(key) is not str or key not in described:
            raise ValueError("it lists a storage that nothing uses")
        dtype, count = described[key]
        if int.from_bytes(span.part(at, 8).read(), "little") != count:
            raise ValueError(f"storage {key} has two sizes")
        spans[key] = span.part(at + 8, count * dtype.itemsize)
        at += 8 + spans[key].size
    return content, Storages(spans.get)
