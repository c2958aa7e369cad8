"""Finding rows by their ids. A dict of a million ids takes over a second to build, and sorted hashes a tenth."""

from itertools import count

import numpy as np

from fusecli.base.errors import InputError
from fusecli.base.text import counted
from fusecli.rows.steps import ABSENT

_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, whose bits have no pattern


def shown(id: bytes) -> str:
    return repr(id.decode(errors="replace"))


def _hashes(ids: np.ndarray, seed: int) -> np.ndarray:
    """Zeros that fill an id up add nothing, so the width of the array doesn't matter."""
    words = ids.astype(f"S{-(-ids.itemsize // 8) * 8}")[:, None].view("u8")
    hashes = np.zeros(len(ids), "u8")
    for position in range(words.shape[1]):
        mixed = words[:, position] * np.uint64((2 * hash((seed, position)) + 1) % 2**64)
        for _ in range(2):
            mixed ^= mixed >> np.uint64(32)
            mixed *= _ODD_MULTIPLIER
        hashes += mixed
    return hashes


class IdIndex:
    """Of the tensor `name` in `file`, whose ids are NumPy's bytes type. A repeated id is an error."""

    def __init__(self, ids: np.ndarray, name: str, file: str) -> None:
        self.ids = ids
        for self._seed in count():
            hashes = _hashes(ids, self._seed)
            self._rows = np.argsort(hashes)
            self._hashes = hashes[self._rows]
            ties = np.flatnonzero(self._hashes[1:] == self._hashes[:-1])
            if (ids[self._rows[ties]] == ids[self._rows[ties + 1]]).all():  # else two ids share a hash by chance
                break
        if ties.size:
            repeated, first = np.unique(self._hashes[ties]), self._rows[np.union1d(ties, ties + 1)].min()
            raise InputError(
                f"{name} holds {counted(len(repeated), 'id')} more than once, first {shown(ids[first])}",
                "Keep one row for each id, or name other ids with --on.",
                file,
            )

    def __len__(self) -> int:
        return len(self.ids)

    def rows_of(self, wanted: np.ndarray) -> np.ndarray:
        """ABSENT for an id that isn't here."""
        if not len(self.ids):
            return np.full(len(wanted), ABSENT)
        hashes = _hashes(wanted, self._seed)
        order = np.argsort(hashes)  # searches in order stay in the processor's cache
        rows = np.empty(len(wanted), "i8")
        rows[order] = self._rows.take(np.searchsorted(self._hashes, hashes[order]), mode="clip")
        return np.where(self.ids[rows] == wanted, rows, ABSENT)
