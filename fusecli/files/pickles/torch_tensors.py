"""The tensors that the `_rebuild` functions of torch._utils and torch._tensor would give."""

from collections.abc import Sequence
from typing import Any

from fusecli.base import dtypes
from fusecli.files.pickles.records import Record, counts_of
from fusecli.files.pickles.spans import Span
from fusecli.files.pickles.storages import Storages
from fusecli.files.tensors import Tensor

PREFIXES = ("torch._utils._rebuild_", "torch._tensor._rebuild_", "torch.nested._internal.nested_tensor._rebuild_")


def unsupported(what: str, shape: Sequence[int] = (0, 0)) -> Tensor:
    """Listed, so that using it is an error. An unknown shape has two axes, as a feature's would."""
    return Tensor(dtypes.DType(what, 0, "unsupported", "", what), counts_of(shape))


def rebuild_tensor(record: Record, storages: Storages) -> Tensor:
    arguments = record.arguments

    match record.name.rpartition("._rebuild_")[2]:
        case "tensor" | "tensor_v2":
            return _strided(storages, arguments, None, arguments[6:7])
        case "tensor_v3":
            dtype = dtypes.from_common_name(arguments[6].name.removeprefix("torch."))
            return _strided(storages, arguments, dtype, arguments[7:8])
        case "parameter" | "parameter_with_state" | "device_tensor_from_cpu_tensor":
            return rebuild_tensor(arguments[0], storages)
        case "from_type" | "from_type_v2":
            return rebuild_tensor(Record(arguments[0].name, arguments[2]), storages)
        case "meta_tensor_no_storage":
            return unsupported("meta", arguments[1])
        case "qtensor":
            return unsupported("quantized", arguments[2])
        case "wrapper_subclass":
            return unsupported(arguments[0].name.rpartition(".")[2], arguments[2])
        case "sparse_tensor":
            is_coo = arguments[0].arguments[0] == "torch.sparse_coo"
            return unsupported("sparse", arguments[1][2 if is_coo else 3])
        case "nested_tensor" | "njt":
            return unsupported("nested", (0, 0, 0))
        case other:
            return unsupported(other)


def _strided(
    storages: Storages, arguments: Any, dtype: dtypes.DType | None, metadata: Sequence[Record | None]
) -> Tensor:
    storage, offset, shape, strides = arguments[:4]
    storage_dtype, span = storages.locate(storage)
    dtype, shape, (offset, *strides) = dtype or storage_dtype, counts_of(shape), counts_of((offset, *strides))
    if dtype.kind not in ("float", "integer"):
        return Tensor(dtype, shape)
    if metadata and metadata[0] and metadata[0].pairs:
        return unsupported("negated view", shape)  # torch saves only bits that are set, and conj is for complex types
    return view_of(span, dtype, offset, shape, strides, storages.big_endian)


def view_of(
    span: Span, dtype: dtypes.DType, offset: int, shape: Sequence[int], strides: Sequence[int], big_endian: bool
) -> Tensor:
    """`offset` and `strides` count elements, and none is negative."""
    last, itemsize = offset, dtype.itemsize
    for length, stride in zip(shape, strides, strict=True):
        last += (length - 1) * stride
    if (last + 1) * itemsize > span.size and 0 not in shape:
        raise ValueError(f"a tensor of shape {shape} reaches past its storage of {span.size:,} bytes")
    strides = [stride * itemsize for stride in strides]
    return Tensor(dtype, shape, span.store, span.address + offset * itemsize, strides, big_endian)
