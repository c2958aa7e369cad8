"""The one pass of `probe` over the features: each is pooled under every mode, into a temporary file."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from fusecli.aggregate.plan import AggregationPlan
from fusecli.aggregate.recipe import Recipe
from fusecli.backends.choice import start_backend
from fusecli.base.dtypes import F32, F64
from fusecli.engine.plan import OutputOptions
from fusecli.engine.stream import stream
from fusecli.files.scratch import ScratchFile
from fusecli.files.stores import MemoryStore, Store
from fusecli.files.tensors import Tensor
from fusecli.files.writer import Writer
from fusecli.rows.contents import Contents
from fusecli.rows.feature import Feature

AS_IT_IS = "none"  # the mode of a feature without steps
_IN_MEMORY_BYTES = 400 << 20


class Pooled(NamedTuple):
    """One feature under one mode."""

    name: str
    mode: str
    tensor: Tensor  # (rows, width)

    @property
    def width(self) -> int:
        return self.tensor.shape[1]

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        tensor = self.tensor
        if isinstance(tensor.store, MemoryStore):
            whole = np.ndarray(tensor.shape, tensor.dtype.storage, tensor.store.data, tensor.address, tensor.strides)
            return whole[rows, columns]
        return tensor.read((rows, columns))


class _Spool:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._file, self._dtype = recipe, ScratchFile(), F32
        self._nbytes = self._rows = 0

    def add(self, contents: Contents, features: list[Feature], threads: int) -> None:
        if not self._rows and any(feature.reader.dtype == F64 for feature in features):
            self._dtype = F64
        output = OutputOptions(dtype=self._dtype)
        plan = AggregationPlan(contents._replace(features=features), output, self._recipe, "pooled")
        (result,) = plan.computed
        writer = Writer(self._file.write, {result.name: self._nbytes}, with_checksum=False)
        stream(plan, start_backend("numpy", "cpu"), writer, threads)
        self._nbytes, self._rows = self._nbytes + result.nbytes, self._rows + result.shape[0]

    def pooled(self, features: Sequence[Feature]) -> list[Pooled]:
        store: Store = self._file
        if self._nbytes <= _IN_MEMORY_BYTES:
            store = MemoryStore(data := np.empty(self._nbytes, "u1"))
            self._file.read(0, data.data)
        found, address = [], 0
        for mode, feature in product(self._recipe.modes, features):
            strides = (self._nbytes // self._rows, self._dtype.itemsize)
            tensor = Tensor(self._dtype, (self._rows, feature.width), store, address, strides)
            found.append(Pooled(feature.name, mode, tensor))
            address += feature.width * self._dtype.itemsize
        return found


class Pooler:
    def __init__(self, recipe: Recipe, threads: int) -> None:
        self._spools, self._threads = {True: _Spool(recipe), False: _Spool(Recipe((AS_IT_IS,)))}, threads

    def add(self, contents: Contents) -> None:
        for has_steps, spool in self._spools.items():
            if features := [feature for feature in contents.features if feature.has_steps == has_steps]:
                spool.add(contents, features, self._threads)

    def pooled(self, features: Sequence[Feature]) -> list[Pooled]:
        found = []
        for has_steps, spool in self._spools.items():
            found += spool.pooled([feature for feature in features if feature.has_steps == has_steps])
        return found
