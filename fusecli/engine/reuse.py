"""One plan for all files of a batch that hold tensors of the same names and shapes.

Planning takes longer than a small file's arithmetic. So a plan is made for tensors that read through slots, and
each later file's tensors are put into those. A plan that looked at any values is good for its own file only.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from fusecli.engine.plan import Plan
from fusecli.files.provenance import METADATA_KEY
from fusecli.files.source import Source
from fusecli.files.stores import Place, Store
from fusecli.files.tensors import RaggedTensor, Tensor, TextTensor
from fusecli.rows.ambiguities import lengths_beside
from fusecli.rows.catalog import Catalog

_PLANS_KEPT = 1024
_MOST_TENSORS = 64
_EMPTY = Tensor.__new__(Tensor)


class _Slot(Store):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.is_used = tensor, False

    def mark_used(self) -> None:
        self.is_used = True

    def in_file(self, address: int) -> Place | None:
        return self.tensor.store.in_file(self.tensor.address + address)

    def read(self, address: int, into: memoryview) -> None:
        self.is_used = True
        self.tensor.store.read(self.tensor.address + address, into)

    def read_runs(self, addresses: list[int], sizes: list[int], into: memoryview) -> None:
        self.is_used = True
        self.tensor.store.read_runs([self.tensor.address + address for address in addresses], sizes, into)

    def gather(self, addresses: np.ndarray, into: np.ndarray) -> None:
        self.is_used = True
        self.tensor.store.gather(self.tensor.address + addresses, into)

    def as_tensor(self) -> Tensor:
        held = self.tensor
        if isinstance(held, TextTensor):
            return TextTensor(held.shape, partial(self._text, held))
        return Tensor(held.dtype, held.shape, self, 0, held.strides, held.big_endian)

    def _text(self, held: Tensor) -> np.ndarray:
        self.is_used = True
        return held.values()


class PlanCache:
    def __init__(self) -> None:
        self._plans: dict[object, tuple[Plan, list[_Slot]]] = {}
        self._filled: list[_Slot] = []

    def plan(self, source: Source, make_plan: Callable[[Catalog], Plan], any_stem: bool) -> Plan:
        """With `any_stem`, a tensor that is named after its file may go by another file's name in the plan."""
        tensors = source.tensors
        if len(tensors) > _MOST_TENSORS or any(isinstance(tensor, RaggedTensor) for tensor in tensors.values()):
            return make_plan(Catalog([source]))
        key = _outline(source, any_stem)
        self.release()
        if (known := self._plans.get(key)) and (known[0].contents.selection.layouts or not lengths_beside(source)):
            plan, self._filled = known
            for slot, tensor in zip(self._filled, tensors.values(), strict=True):
                slot.tensor = tensor
            plan.contents.catalog.sources = [source]
            return plan
        slots = [_Slot(tensor) for tensor in tensors.values()]
        source.tensors = {name: slot.as_tensor() for name, slot in zip(tensors, slots, strict=True)}
        plan = make_plan(Catalog([source]))
        if not any(slot.is_used for slot in slots) and not _holds_values_of_its_file(plan):
            if len(self._plans) >= _PLANS_KEPT:
                del self._plans[next(iter(self._plans))]
            self._plans[key], self._filled = (plan, slots), slots
        return plan

    def release(self) -> None:
        """Let go of the last file's tensors, which may hold memory."""
        for slot in self._filled:
            slot.tensor = _EMPTY
        self._filled = []


def _outline(source: Source, any_stem: bool) -> object:
    """All that planning sees of a file without reading its values."""
    stem = source.stem if any_stem else None
    tensors = [
        (None if name == stem else name, tensor.dtype.name, tensor.shape, tensor.strides, tensor.big_endian)
        for name, tensor in source.tensors.items()
    ]
    # A result's record differs from file to file only in its end, which no plan looks at.
    record = source.metadata.get(METADATA_KEY, "").partition(',"sources":')[0]
    return (source.format, frozenset(source.unnamed), frozenset(source.in_nested_lists), record, *tensors)


def _holds_values_of_its_file(plan: Plan) -> bool:
    kept = plan.kept[1:] if plan.has_file_id and plan.output.merging else plan.kept  # a merge writes that id itself
    has_text = any(column.dtype.kind == "text" for column in kept)
    return has_text or bool(plan.contents.catalog.side_sources) or plan.contents.selection.row_per_tensor
