"""Tensors made of Python's own numbers and strings."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fusecli.base import dtypes
from fusecli.base.errors import InputError
from fusecli.files.pickles.spans import LongText, report_damage
from fusecli.files.source import check_expansion
from fusecli.files.stores import DeferredStore, MemoryStore, OpenFile, Store
from fusecli.files.tensors import RAGGED, RaggedTensor, Tensor, TextTensor, tensor_of

NUMBER_TYPES = {bool, int, float, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")}
TEXT_TYPES = {str, LongText}


def numbers_tensor(numbers: Sequence[Any], types: Collection[type], shape: Sequence[int], path: str) -> Tensor | None:
    """`numbers` are flat, and of the given `types`. It is None unless they are all numbers or 0-d tensors."""
    if not all(kind in NUMBER_TYPES or kind is Tensor for kind in types):
        return None
    if Tensor not in types:
        for element in (np.result_type(*types), np.uint64):  # hashes may need the last bit
            try:
                return tensor_of(np.array(numbers, element).reshape(shape))
            except OverflowError:
                if float in types:
                    break
        return Tensor(dtypes.OBJECT, shape)
    tensors = [number for number in numbers if type(number) is Tensor]
    if any(tensor.shape or tensor.dtype.kind not in ("float", "integer") for tensor in tensors):
        return None
    decoded = {"f4" if t.dtype.kind == "float" and t.dtype.bits < 32 else t.dtype.storage for t in tensors}
    element = np.result_type(*decoded, *(kind for kind in types if kind is not Tensor))

    def gather() -> Store:
        with report_damage(path):
            return MemoryStore(np.array([n.values() if type(n) is Tensor else n for n in numbers], element))

    return Tensor(dtypes.from_common_name(element.name), shape, DeferredStore(gather))


def texts_tensor(texts: Sequence[str | LongText], shape: Sequence[int], file: OpenFile) -> TextTensor:
    def encode() -> np.ndarray:
        with report_damage(file.path):
            longest = max(len(text) if isinstance(text, str) else text.size for text in texts)
            check_expansion(len(texts) * longest, file)  # each is padded to the longest
            encoded = [
                text.encode(errors="surrogateescape") if isinstance(text, str) else text.read() for text in texts
            ]
            return np.array(encoded, "S")

    return TextTensor(shape, encode)


class RaggedLists(RaggedTensor):
    """`flat` holds one row after another."""

    def __init__(self, flat: Tensor, lengths: Sequence[int]) -> None:
        super().__init__(flat.dtype, (len(lengths), RAGGED), flat.store, strides=(0, flat.dtype.itemsize))
        self._lengths = np.array(lengths, np.int64)
        self._addresses = (np.cumsum(self._lengths) - self._lengths) * flat.dtype.itemsize
        self.mean_steps = flat.shape[0] / len(lengths)

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._addresses[rows], self._lengths[rows]

    def dense(self) -> Tensor:
        raise InputError(
            f"a list's rows differ in length, from {self._lengths.min():,} to {self._lengths.max():,}",
            "Pad them to one length, and save the file again.",
        )
