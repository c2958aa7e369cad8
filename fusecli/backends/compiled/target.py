"""How a kernel is fitted to a CPU's vector registers."""

from collections.abc import Mapping
from typing import NamedTuple


class Blocking(NamedTuple):
    """A matrix product keeps `strips` x `rows` sums in registers, and needs `strips` + 1 more for its operands."""

    lanes: int  # floats in a vector, and so queries in a strip; a multiple of 4
    strips: int  # strips in a tile of queries
    rows: int  # keys, or units of the values, multiplied at once with a whole tile
    tail_rows: int = 8  # the same with one strip of a tile that is not full
    tile_keys: int = 128  # keys in a tile, whose scores should stay in the first-level cache


SSE = Blocking(lanes=4, strips=2, rows=4)
# Eight sums nearly keep Zen's multipliers busy, in a tile that short rows fill. Haswell's are slower, and need ten.
AVX2_ZEN = Blocking(lanes=8, strips=2, rows=4)
AVX2 = Blocking(lanes=8, strips=3, rows=4)
AVX512 = Blocking(lanes=16, strips=4, rows=4, tile_keys=96)
NEON = Blocking(lanes=4, strips=4, rows=4)
_FEW_QUERIES = 8
_MANY_QUERIES = 512


class Panel(NamedTuple):
    """The part of a linear layer's result that is summed in registers: two vectors of outputs for each token."""

    outputs: int
    tokens: int


class Target(NamedTuple):
    """A CPU in LLVM's terms."""

    triple: str
    cpu: str
    features: str
    blocking: Blocking

    @property
    def widens_halves(self) -> bool:
        return "+f16c" in self.features.split(",") or self.blocking == NEON

    def for_queries(self, count: int) -> "Target":
        """For rows of about so many queries. The values are the same, and only the tile of queries is fitted."""
        if count >= _MANY_QUERIES and self.blocking == AVX2_ZEN and "+fma" in self.features.split(","):
            return self._replace(blocking=AVX2)
        if count > _FEW_QUERIES:
            return self
        lanes = min(self.blocking.lanes, _FEW_QUERIES)
        few = self.blocking._replace(lanes=lanes, strips=1, rows=self.blocking.tail_rows)
        return self._replace(blocking=few)

    @property
    def panel(self) -> Panel | None:
        """None where linear layers are left to BLAS, which on Arm may have a matrix unit to use."""
        if self.blocking in (AVX2, AVX2_ZEN):
            return Panel(outputs=16, tokens=6)
        return Panel(outputs=32, tokens=8) if self.blocking == AVX512 else None


def blocking_for(triple: str, cpu: str, features: Mapping[str, bool]) -> Blocking:
    if triple.startswith(("aarch64", "arm64")):
        return NEON
    if features.get("avx512f"):
        return AVX512
    if features.get("avx"):
        return AVX2_ZEN if cpu.startswith("znver") or not features.get("fma") else AVX2
    return SSE
