"""What this process may use."""

import math
import os
from contextlib import suppress
from functools import cache


@cache
def usable_cores() -> int:
    """The cores that affinity (taskset, SLURM) and a container's quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
