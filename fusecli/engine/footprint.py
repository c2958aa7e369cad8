"""The memory that a job takes, and so how many workers it can have."""

from typing import NamedTuple

_COMPILER_BYTES = 72 << 20


class Footprint(NamedTuple):
    """Sizes count elements of the arithmetic."""

    per_worker: int
    shared: int = 0  # held once for all workers
    has_kernels: bool = False

    def workers_within(self, total_bytes: int, itemsize: int) -> int:
        spare_bytes, worker_bytes = total_bytes - self.shared * itemsize, self.per_worker * itemsize
        compiler_bytes = _COMPILER_BYTES if self.has_kernels else 0
        # The compiler's share is a worst case, which isn't worth the second worker.
        return max((spare_bytes - compiler_bytes) // worker_bytes, min(2, spare_bytes // worker_bytes))
