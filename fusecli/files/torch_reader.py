"""Files written by torch.save, as a flat set of tensors whose nested names are joined with dots."""

import os
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch

from fusecli.base import dtypes, limits
from fusecli.base.errors import FileError
from fusecli.files.numpy_reader import open_archive
from fusecli.files.source import OpenFile, Source, check_expansion
from fusecli.files.tensors import DeferredTensor, MemoryTensor, Tensor
from fusecli.files.unpickle import StandIn, unpickle

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def read_torch(source: Source, file: OpenFile, stem: str, checkpoint: bool) -> None:
    zipped = os.pread(file.descriptor, 2, 0) == b"PK"
    if zipped:
        open_archive(source, file)
    content = unpickle(file, zipped=zipped, checkpoint=checkpoint)
    for path, tensor in _Walk(checkpoint).tensors(content, (), ()):
        # A tensor made by expand() is far larger than what the file stores of it.
        check_expansion(tensor.nbytes, file)
        source.add(".".join(path) or stem, tensor)


class _Walk:
    """In a checkpoint only tensors count. Elsewhere so do arrays and lists of numbers, which may be masks."""

    def __init__(self, checkpoint: bool) -> None:
        self._checkpoint, self._values_seen = checkpoint, 0

    def tensors(
        self, node: object, path: tuple[str, ...], ancestors: tuple[int, ...]
    ) -> Iterator[tuple[tuple[str, ...], Tensor]]:
        self._count(len(ancestors))
        if isinstance(node, torch.Tensor):
            yield path, _from_torch(node)
        elif isinstance(node, np.ndarray):
            yield path, _from_numpy(node)
        elif not self._checkpoint and (numbers := self._as_array(node, len(ancestors))) is not None:
            yield path, _from_numpy(numbers)
        elif id(node) not in ancestors:
            if isinstance(node, StandIn) and not self._checkpoint and not isinstance(node.state, dict):
                yield path, Tensor(dtypes.OBJECT, ())
            for position, (key, child) in enumerate(self._children(node)):
                name = str(key if isinstance(key, str | int | float) else position)
                yield from self.tensors(child, (*path, name), (*ancestors, id(node)))

    def _children(self, node: object) -> Iterator[tuple[object, object]]:
        if isinstance(node, StandIn) and not self._checkpoint:
            # A named tuple is made from its items, and other objects get their attributes afterwards.
            node = node.state or [
                item if isinstance(item, torch.Tensor | np.ndarray) else None for item in node.arguments
            ]
        if isinstance(node, dict):
            yield from dict.items(node)
        elif isinstance(node, list | tuple):
            yield from enumerate(node)

    def _as_array(self, node: object, depth: int) -> np.ndarray | None:
        with suppress(ValueError):  # rows of different lengths
            if isinstance(node, list | tuple) and self._holds_only_numbers(node, depth):
                return np.array(node)
        return None

    def _holds_only_numbers(self, items: list | tuple, depth: int) -> bool:
        for item in items:
            self._count(depth)
            if not (
                self._holds_only_numbers(item, depth + 1)
                if isinstance(item, list | tuple)
                else isinstance(item, int | float)
            ):
                return False
        return bool(items)

    def _count(self, depth: int) -> None:
        self._values_seen += 1
        if depth > limits.NESTING:
            raise FileError(
                f"it is nested deeper than the limit of {limits.NESTING} levels", "Save a flat dict of tensors."
            )
        if self._values_seen > limits.PICKLED_VALUES:
            raise FileError(
                f"it holds more Python values than the limit of {limits.PICKLED_VALUES:,}",
                "Save a flat dict of tensors.",
            )


def _from_numpy(array: np.ndarray) -> Tensor:
    dtype = dtypes.from_common_name(array.dtype.name)
    return DeferredTensor(dtype, array.shape, lambda: MemoryTensor(dtype, array))


def _from_torch(tensor: torch.Tensor) -> Tensor:
    dtype = dtypes.from_common_name(str(tensor.dtype).removeprefix("torch."))
    unreadable = {"nested": tensor.is_nested, "meta": tensor.is_meta, "quantized": tensor.is_quantized}
    for what, is_so in (unreadable | {"sparse": tensor.layout != torch.strided}).items():
        if is_so:
            shape = (0,) * tensor.ndim if tensor.is_nested else tensor.shape
            return Tensor(dtypes.DType(what, 0, "unsupported", "", what), shape)

    def load() -> Tensor:
        bits = tensor.detach().resolve_conj().resolve_neg().contiguous().view(_INTEGER_OF_SIZE[dtype.itemsize])
        return MemoryTensor(dtype, bits.numpy().view(dtype.storage))

    return DeferredTensor(dtype, tensor.shape, load)
