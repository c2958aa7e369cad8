"""The tensors of one job, under the names that flags may use for them."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusecli.base.errors import InputError, os_errors_as
from fusecli.base.text import listed, natural_key
from fusecli.files import provenance
from fusecli.files.overwrite import FileId, file_id
from fusecli.files.source import Source
from fusecli.files.tensors import Tensor


class Entry(NamedTuple):
    name: str  # NAME where that is unique, else STEM/NAME
    own_name: str  # within its input
    origin: int  # the position of its input
    tensor: Tensor


class Catalog:
    def __init__(self, sources: Sequence[Source], stems: Sequence[str]) -> None:
        self.sources = sources
        self.records = [self._record(source) for source in sources]
        self._sharing: dict[str, list[Entry]] = defaultdict(list)
        self._by_address: dict[str, list[Entry]] = defaultdict(list)
        self._by_origin: dict[tuple[int, str], Entry] = {}
        for origin, (source, stem) in enumerate(zip(sources, stems, strict=True)):
            for own_name, tensor in source.tensors.items():
                shared = len(sources) > 1 and sum(own_name in other.tensors for other in sources) > 1
                entry = Entry(f"{stem}/{own_name}" if shared else own_name, own_name, origin, tensor)
                self._by_origin[origin, own_name] = entry
                self._sharing[own_name].append(entry)
                self._by_address[f"{stem}/{own_name}"].append(entry)
        self.entries = sorted(self._by_origin.values(), key=lambda entry: natural_key(entry.name))
        if len({entry.name for entry in self.entries}) < len(self.entries):
            raise InputError(
                f"the inputs have tensors of one name, and their stems ({listed(stems)}) don't tell them apart",
                "Give each input a name of its own: ALIAS=PATH.",
            )

    @staticmethod
    def _record(source: Source) -> provenance.Record:
        if not source.metadata:
            return {}
        with os_errors_as(source.path):
            return provenance.from_metadata(source.metadata)

    def file_ids(self) -> set[FileId]:
        return {file_id(file.status) for source in self.sources for file in source.files}

    def check_unchanged(self) -> None:
        for source in self.sources:
            source.check_unchanged()

    def may_be_mask(self, entry: Entry) -> bool:
        """What a result only kept describes that job's inputs, and not the result."""
        options = self.records[entry.origin].get("options")
        return not isinstance(options, dict) or entry.own_name not in options.get("keep", ())

    def beside(self, origin: int, own_name: str) -> Entry | None:
        return self._by_origin.get((origin, own_name))

    def named(self, name: str) -> list[Entry]:
        """Every tensor that answers to `name`: more than one only if several inputs hold it."""
        return self._sharing.get(name) or self._by_address.get(name) or []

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
        return InputError(f"{asker} names {name}, but the tensors are {listed(names)}", suggestion(name, names))

    def globbed(self, pattern: str) -> list[Entry]:
        names = [*self._sharing, *self._by_address] if "/" in pattern else self._sharing
        found = {entry for name in fnmatch.filter(names, pattern) for entry in self.named(name)}
        return sorted(found, key=lambda entry: natural_key(entry.name))

    def split(self, texts: Iterable[str]) -> list[str]:
        """The names in comma-separated lists. A name with a comma in it wins over splitting."""
        names = []
        for text in texts:
            words = (
                [text] if self.named(text) else [word if self.named(word) else word.strip() for word in text.split(",")]
            )
            names += [word for word in words if word or self.named(word)]
        return names


def suggestion(name: str, names: Sequence[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, names, 1)
    return f"Did you mean {close[0]}?" if close else "Choose among those; `fusecli inspect` shows their shapes."
