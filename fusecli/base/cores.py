"""The cores that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

MEMBERSHIPS, CGROUPS = "/proc/self/cgroup", "/sys/fs/cgroup"


@cache
def usable_cores() -> int:
    """Those that affinity (taskset, SLURM) and the quotas of containers and services leave."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, _quotas())])


def _quotas() -> Iterator[float]:
    """In cores, of this process's control group and of every group above it."""
    for _, controllers, group in (line.split(":", 2) for line in _text(MEMBERSHIPS).splitlines()):
        if not controllers:
            root, files = CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # version 1
            root, files = f"{CGROUPS}/{controllers}", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        names = group.rstrip("/").split("/")
        for depth in range(len(names), 0, -1):
            words = " ".join(_text("/".join([root, *names[1:depth], file])) for file in files).split()
            if len(words) == 2 and words[0].isdigit():  # else "max" or -1, for no quota
                yield int(words[0]) / int(words[1])


def _text(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""
