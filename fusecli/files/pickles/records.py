"""Unpickling into inert records of what the file asked for."""

import io
import pickle
from typing import Any

from fusecli.files.pickles.opcodes import joblib_dump, screen
from fusecli.files.pickles.spans import LongText, Span, in_memory

# A global's name has a dot, so no file can claim these.
DICT, STORAGE = "dict", "storage"
_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "torch.tensor": "torch._tensor",
}
_MOST_AXES, _MOST_ARGUMENTS = 64, 255


class Record:
    """Stands for a global, or with `arguments` for the result of calling it, and only keeps what it is given."""

    __slots__ = ("arguments", "items", "name", "pairs", "rebuilt", "state")

    def __init__(self, name: str = DICT, arguments: Any = ()) -> None:
        self.name, self.arguments = name, arguments
        self.pairs: list[tuple[Any, Any]] = []
        self.items: list[Any] = []
        self.state: Any = None
        self.rebuilt: Any = None

    def __call__(self, *arguments: object) -> "Record":
        if len(arguments) > _MOST_ARGUMENTS:  # each call copies them, though the file may hold them once
            raise ValueError(f"{self.name} is given {len(arguments):,} arguments")
        return Record(self.name, arguments)

    def __setitem__(self, key: object, value: object) -> None:
        self.pairs.append((key, value))

    def extend(self, items: list[object]) -> None:
        self.items += items

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    storages: list[Record]

    def find_class(self, module: str, name: str) -> Record:
        if module.endswith("joblib.numpy_pickle"):
            raise joblib_dump()
        return Record(f"{_RENAMED_MODULES.get(module, module)}.{name}", None)

    def persistent_load(self, identity: Any) -> object:
        if identity[0] == "module":  # the legacy format saves the source of each nn.Module beside its class
            return identity[1]
        self.storages.append(storage := Record(STORAGE, identity))
        return storage


def unpickle(span: Span, start: int = 0) -> tuple[Any, list[Record], int]:
    """The content of the pickle at `start`, the torch storages that it refers to, and its end."""
    program, pushed, end = screen(span, start, Record)
    # This encoding keeps every byte of Python 2's strings.
    unpickler = _Unpickler(io.BytesIO(program), encoding="utf-8", errors="surrogateescape", buffers=pushed)
    unpickler.storages = []
    return unpickler.load(), unpickler.storages, end


def bytes_of(saved: Any) -> bytes | bytearray | Span:
    """Bytes, as any protocol or version of Python saves them."""
    if isinstance(saved, bytes | bytearray | Span):
        return saved
    if isinstance(saved, str):
        return saved.encode(errors="surrogateescape")
    if saved.name == "_codecs.encode" and saved.arguments[1] == "latin1":
        text = saved.arguments[0]
        return text.as_latin1() if isinstance(text, LongText) else text.encode("latin-1")
    if saved.name == "builtins.bytes" and not saved.arguments:
        return b""
    raise ValueError("an array's bytes are missing")


def span_of(saved: object) -> Span:
    data = bytes_of(saved)
    return data if isinstance(data, Span) else in_memory(data)


def counts_of(saved: Any) -> tuple[int, ...]:
    """A shape, strides or offsets, checked."""
    counts = tuple(saved.arguments[0] if isinstance(saved, Record) else saved)  # the record of a torch.Size
    if len(counts) > _MOST_AXES:
        raise ValueError(f"a tensor has {len(counts):,} axes")
    for count in counts:
        if type(count) is not int or not 0 <= count < 1 << 63:
            raise ValueError("a tensor's shape, strides or offset are not counts")
    return counts
