"""The tensors of one job, under the names that flags may use for them."""

import fnmatch
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from fusecli.base.errors import InputError, blame_file
from fusecli.base.text import listed, natural_key
from fusecli.files import provenance
from fusecli.files.overwrite import FileId, file_id
from fusecli.files.source import Source
from fusecli.files.tensors import Tensor


class Entry:
    __slots__ = ("name", "origin", "own_name", "tensor", "whole")

    def __init__(self, name: str, own_name: str, origin: int, tensor: Tensor, whole: "Entry | None" = None) -> None:
        self.name = name  # NAME where that is unique, else STEM/NAME
        self.own_name = own_name  # within its input
        self.origin = origin  # the position of its input
        self.tensor = tensor
        self.whole: Entry = whole or self  # for a layer, the stored tensor that it is a part of

    @property
    def last_name(self) -> str:
        """Without the names of the dicts or groups that hold it."""
        return self.own_name.rpartition(".")[2]


class Catalog:
    """A table of labels comes last among the sources."""

    def __init__(self, sources: Sequence[Source], has_table: bool = False) -> None:
        self.sources, self.inputs = sources, len(sources) - has_table
        self.records = [_record(source) for source in sources]
        self.side_sources: list[Source] = []  # files of lengths or offsets
        self.layers: dict[Entry, list[Entry]] = {}
        self._stems = [source.stem for source in sources]
        if has_table and self._stems[-1] in self._stems[:-1]:
            self._stems[-1] = "table"
        self._by_name: dict[str, list[Entry]] = defaultdict(list)
        self._by_address: dict[str, list[Entry]] = defaultdict(list)
        self._by_origin: dict[tuple[int, str], Entry] = {}
        holders = Counter(name for source in sources for name in source.tensors) if len(sources) > 1 else {}
        for origin, source in enumerate(sources):
            for own_name, tensor in provenance.with_text(source.tensors, self.records[origin]).items():
                name = f"{self._stems[origin]}/{own_name}" if holders and holders[own_name] > 1 else own_name
                self._register(Entry(name, own_name, origin, tensor))
        self.entries = sorted(self._by_origin.values(), key=lambda entry: natural_key(entry.name))
        if holders and len({entry.name for entry in self.entries}) < len(self.entries):
            raise InputError(
                f"the inputs have tensors of one name, and their stems ({listed(self._stems)}) don't tell them apart",
                "Give each input a name of its own: ALIAS=PATH.",
            )

    def _register(self, entry: Entry) -> None:
        self._by_origin[entry.origin, entry.own_name] = entry
        self._by_name[entry.own_name].append(entry)
        self._by_address[f"{self._stems[entry.origin]}/{entry.own_name}"].append(entry)

    def add_layers(self, whole: Entry, tensors: Sequence[Tensor]) -> None:
        """They answer to NAME.0, NAME.1 and so on, but aren't among the entries."""
        self.layers[whole] = [
            Entry(f"{whole.name}.{i}", f"{whole.own_name}.{i}", whole.origin, tensor, whole)
            for i, tensor in enumerate(tensors)
        ]
        for layer in self.layers[whole]:
            if not self.beside(layer.origin, layer.own_name):
                self._register(layer)

    def file_ids(self) -> set[FileId]:
        return {file_id(file.status) for source in (*self.sources, *self.side_sources) for file in source.files}

    def check_unchanged(self) -> None:
        for source in self.sources:
            source.check_unchanged()

    def is_column(self, entry: Entry) -> bool:
        """Of the table of labels."""
        return entry.origin >= self.inputs

    def may_be_mask(self, entry: Entry) -> bool:
        """What a result only kept describes that job's inputs, and not the result."""
        options = self.records[entry.origin].get("options")
        was_kept = isinstance(options, dict) and entry.own_name in options.get("keep", ())
        return not was_kept and not self.is_column(entry)

    def beside(self, origin: int, own_name: str) -> Entry | None:
        return self._by_origin.get((origin, own_name))

    def named(self, name: str) -> list[Entry]:
        """Every tensor that answers to `name`: more than one only if several inputs hold it."""
        return self._by_name.get(name) or self._by_address.get(name) or []

    def one(self, name: str, asker: str) -> Entry:
        found = self.named(name)
        if len(found) == 1:
            return found[0]
        if found:
            choices = listed(entry.name for entry in found)
            raise InputError(f"{asker} names {name}, which several inputs hold", f"Say which: {choices}.")
        raise self.unknown(name, asker)

    def unknown(self, name: str, asker: str) -> InputError:
        names = [entry.name for entry in self.entries]
        hint = suggestion(name, names)
        if os.path.isfile(name):
            hint = f"To use a tensor of the file {name}, add --join and that file to the inputs, and name the tensor."
        return InputError(f"{asker} names {name}, but the tensors are {listed(names)}", hint)

    def globbed(self, pattern: str) -> list[Entry]:
        names = [*self._by_name, *self._by_address] if "/" in pattern else self._by_name
        found = {entry for name in fnmatch.filter(names, pattern) for entry in self.named(name)}
        return sorted(found, key=lambda entry: natural_key(entry.name))

    def matching(self, text: str, asker: str) -> list[Entry]:
        """The tensor that the FEATURE of a FEATURE=VALUE names, or those that it matches as a glob."""
        return self.globbed(text) if not self.named(text) and self.globbed(text) else [self.one(text, asker)]

    def split(self, texts: Iterable[str]) -> list[str]:
        """The names in comma-separated lists. A name with a comma in it wins over splitting."""
        names = []
        for text in texts:
            words = [text] if self.named(text) else text.split(",")
            names += [word if self.named(word) else word.strip() for word in words if self.named(word) or word.strip()]
        return names


def _record(source: Source) -> provenance.Record:
    if not source.metadata:
        return {}
    with blame_file(source.path):
        return provenance.from_metadata(source.metadata)


class PerFeature[T]:
    """The values of a [FEATURE=]VALUE flag. A feature's exact name wins over a glob, and that over a shared value."""

    def __init__(self, pairs: Sequence[tuple[str | None, T]], catalog: Catalog, flag: str) -> None:
        self.shared: T | None = dict(pairs).get(None)
        self.own: dict[Entry, T] = {}
        named = [(text, value) for text, value in pairs if text is not None]
        for text, value in sorted(named, key=lambda pair: bool(catalog.named(pair[0]))):
            self.own |= dict.fromkeys(catalog.matching(text, flag), value)

    def of(self, entry: Entry) -> T | None:
        return self.own.get(entry) or self.own.get(entry.whole) or self.shared


def suggestion(name: str, names: Sequence[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, names[:1000], 1)
    return f"Did you mean {close[0]}?" if close else "Choose among those; `fusecli inspect` shows their shapes."
