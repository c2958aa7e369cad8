"""Naming the tensors among a pickle's nested values."""

from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np

from fusecli.base import dtypes, limits
from fusecli.base.errors import FileError
from fusecli.files.pickles import objects
from fusecli.files.pickles.lists import NUMBER_TYPES, TEXT_TYPES, RaggedLists, numbers_tensor, texts_tensor
from fusecli.files.pickles.numpy_arrays import REBUILDERS, ObjectArray
from fusecli.files.pickles.opcodes import too_many_values
from fusecli.files.pickles.records import DICT, Record
from fusecli.files.pickles.spans import LongText
from fusecli.files.pickles.storages import Storages
from fusecli.files.pickles.torch_tensors import PREFIXES, rebuild_tensor
from fusecli.files.source import Source, check_expansion
from fusecli.files.stores import OpenFile
from fusecli.files.tensors import Tensor

_TUPLE_SUBCLASSES = ("torch.Size", "torch.return_types.")
_TEXT_BYTES_PER_VALUE = 256  # long text that a file holds once may be copied often, as a key is into the names under it


def add_tensors(source: Source, file: OpenFile, content: object, storages: Storages) -> None:
    walk = _Walk(source, file, storages)
    walk.visit(content, "", 0)
    walk.add_notes()
    check_expansion(sum([tensor.nbytes for tensor in source.tensors.values()]), file)


class _Walk:
    """A `path` is a name with a dot after it, or empty. `lists` counts the lists that directly enclose a value."""

    def __init__(self, source: Source, file: OpenFile, storages: Storages) -> None:
        self._source, self._file, self._storages = source, file, storages
        self._ancestors: set[int] = set()
        self._values_seen = 0
        self._found = 0
        self._notes: defaultdict[int, list[tuple[object, str, int]]] = defaultdict(list)  # by depth

    def visit(self, node: Any, path: str, lists: int) -> None:
        depth = len(self._ancestors)
        self._count(1 + len(path) // _TEXT_BYTES_PER_VALUE, depth)
        if type(node) is Record:
            node = self._rebuild(node)
        kind = type(node)
        if kind is Tensor:
            self._add(node, path, lists)
        elif kind is Record or kind is list or kind is tuple:
            if id(node) not in self._ancestors:
                self._ancestors.add(id(node))
                (self._visit_record if kind is Record else self._visit_list)(node, path, lists)
                self._ancestors.remove(id(node))
        elif self._source.checkpoint:
            pass
        elif kind in TEXT_TYPES or isinstance(node, Tensor) or (kind in NUMBER_TYPES and path and not lists):
            self._note(node, path, lists, depth)

    def _visit_list(self, items: list | tuple, path: str, lists: int) -> None:
        tensor = None if self._source.checkpoint else self._as_one_tensor(items)
        if tensor is None:
            for position, item in enumerate(items):
                self.visit(item, f"{path}{position}.", lists + 1)
        elif tensor.dtype.kind in ("text", "object"):
            self._note(tensor, path, lists, len(self._ancestors) - 1)
        else:
            self._add(tensor, path, lists)

    def _visit_record(self, record: Record, path: str, lists: int) -> None:
        if record.arguments is None:  # a class or function itself
            return
        is_object = record.name != DICT and not self._source.checkpoint
        if is_object and (array := objects.as_unreadable_array(record)):
            self._add(array, path, lists)
            return
        found_before, entries, names = self._found, objects.entries_of(record), set()
        for position, (key, value) in enumerate(entries):
            names.add(name := key if type(key) is str else self._key_name(key, position))
            self.visit(value, f"{path}{name}.", 0)
        if record.items:
            self._visit_list(record.items, path, lists)
        if not is_object:
            return
        # A ModelOutput has each field as an entry, as an attribute and as an argument.
        attributes, unnamed = objects.contents_of(record)
        self._count(len(attributes) + len(unnamed), 0)
        for position, (key, value) in enumerate(attributes, len(entries)):
            if (name := self._key_name(key, position)) not in names:
                self.visit(value, f"{path}{name}.", 0)
        named = {id(value) for _, value in chain(entries, attributes)}
        for position, value in enumerate(unnamed, len(record.items)):
            if type(value) in (Record, list, tuple) and id(value) not in named:
                self.visit(value, f"{path}{position}.", lists + 1)
        if found_before == self._found and not record.name.startswith("collections."):
            self._note(Tensor(dtypes.OBJECT, ()), path, lists, len(self._ancestors) - 1)

    def _key_name(self, key: object, position: int) -> str:
        key = self._rebuild(key)
        if isinstance(key, LongText):
            self._count(key.size // _TEXT_BYTES_PER_VALUE, 0)
            key = key.read()
        if isinstance(key, bytes):
            return key.decode(errors="surrogateescape")
        return str(key if isinstance(key, str | int | float | np.generic) else position)

    def _rebuild(self, node: Any) -> Any:
        """The tensor, scalar or list that a record stands for; anything else as it is."""
        if type(node) is not Record or node.name == DICT or node.arguments is None:
            return node
        if node.rebuilt is None:
            if node.name.startswith(PREFIXES):
                node.rebuilt = rebuild_tensor(node, self._storages)
            elif self._source.checkpoint:
                return node
            elif node.name in REBUILDERS:
                array = REBUILDERS[node.name](node, self._file.path)
                if isinstance(array, str):
                    self._count(len(array) // _TEXT_BYTES_PER_VALUE, 0)
                node.rebuilt = self._nested_lists(array) if isinstance(array, ObjectArray) else array
            elif node.name.startswith(_TUPLE_SUBCLASSES):
                node.rebuilt = node.arguments[0]
            elif node.name.endswith(".UserList"):
                node.rebuilt = node.state.pairs[0][1]
            elif node.name == "_codecs.encode":
                node.rebuilt = b""
            else:
                return node.items if node.items and node.state is None else node
        return node.rebuilt

    def _nested_lists(self, array: ObjectArray) -> object:
        items = array.items
        for length in array.shape[:0:-1] if items else ():
            self._count(len(items) // length, 0)
            items = [items[start : start + length] for start in range(0, len(items), length)]
        return items if array.shape else self._rebuild(items[0])

    def _as_one_tensor(self, items: Any) -> Tensor | None:
        """Flattens one level of lists after another, while their lengths agree."""
        shape, ragged_lengths = [len(items)], None
        while True:
            types = set(map(type, items))
            if Record in types:
                items = list(map(self._rebuild, items))
                types = set(map(type, items))
            if not types or not types <= {list, tuple}:
                break
            lengths = list(map(len, items))
            is_ragged = min(lengths) != max(lengths)
            if ragged_lengths or (is_ragged and (len(shape) > 1 or type(max(items, key=len)[0]) in (float, list))):
                return None
            self._count(sum(lengths), len(self._ancestors) + len(shape) - 1)
            items = list(chain.from_iterable(items))
            shape, ragged_lengths = ([len(items)], lengths) if is_ragged else ([*shape, lengths[0]], None)
        if not types:
            return None
        if types <= TEXT_TYPES and (ragged_lengths or len(shape) > 1):
            return Tensor(dtypes.OBJECT, (len(ragged_lengths),) if ragged_lengths else shape)
        is_text = types <= TEXT_TYPES
        tensor = (
            texts_tensor(items, shape, self._file) if is_text else numbers_tensor(items, types, shape, self._file.path)
        )
        if tensor and ragged_lengths:
            return RaggedLists(tensor, ragged_lengths) if tensor.dtype.kind == "integer" else None
        if tensor and len(shape) == 1:
            self._count(len(items), 0)
        return tensor

    def _note(self, value: object, path: str, lists: int, depth: int) -> None:
        """Text, a lone number or an unknown object, which is listed only if there is room."""
        self._found += 1
        if len(notes := self._notes[depth]) <= limits.TENSORS:
            notes.append((value, path, lists))

    def add_notes(self) -> None:
        """Notes never put a file over the limit on tensors: their deepest levels are left out instead."""
        for _, notes in sorted(self._notes.items()):
            if len(self._source.tensors) + len(notes) > limits.TENSORS:
                return
            for value, path, lists in notes:
                if isinstance(value, str | LongText):
                    value = texts_tensor([value], (), self._file)
                elif not isinstance(value, Tensor):
                    value = numbers_tensor([value], [type(value)], (), self._file.path)
                assert isinstance(value, Tensor)
                self._add(value, path, lists)

    def _add(self, tensor: Tensor, path: str, lists: int) -> None:
        self._found += 1
        name = path[:-1] or self._source.stem
        self._source.add(name, tensor)
        if lists:
            self._source.unnamed.add(name)
        if lists > 1:
            self._source.in_nested_lists.add(name)

    def _count(self, values: int, depth: int) -> None:
        self._values_seen += values
        if depth > limits.NESTING:
            raise FileError(
                f"it is nested deeper than the limit of {limits.NESTING} levels", "Save a flat dict of tensors."
            )
        if self._values_seen > limits.PICKLED_VALUES:
            raise too_many_values()
