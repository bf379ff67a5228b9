"""Sharing a host's processor cores among its ranks."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

Core = list[int]  # the logical CPUs of one physical core


def available_cores() -> list[Core]:
    """The cores that this process may use."""
    if sys.platform != "linux":
        return [[cpu] for cpu in range(os.cpu_count() or 1)]
    cores = defaultdict(list)
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores[siblings.read_text() if siblings.exists() else cpu].append(cpu)
    return list(cores.values())


def default_threads(own: Sequence[Core], on_host: Sequence[Sequence[Core]]) -> int:
    """A rank's share of its `own` cores, given those of every rank on its host."""
    cpus = {cpu for core in own for cpu in core}
    rivals = sum(any(cpus.intersection(core) for core in cores) for cores in on_host)
    return max(1, int(min(len(own) / rivals, _quota() / len(on_host))))


def pin(on_host: Sequence[Sequence[Core]], local_rank: int, threads: int) -> None:
    """Give the calling thread, and those it starts, cores of their own if the ranks fill all.

    With cores to spare, two jobs would choose the same ones and leave the others idle.
    """
    cores = on_host[local_rank]
    fills = len(on_host) * threads == len(cores) and all(other == cores for other in on_host)
    if fills and sys.platform == "linux":
        own = cores[local_rank * threads : (local_rank + 1) * threads]
        os.sched_setaffinity(0, [cpu for core in own for cpu in core])
        # The caller has no core left. Woken, this rank must let it wake the others too.
        with suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _quota() -> float:
    """The cores' worth of time that a container may use."""
    try:
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(allowed) / int(period)
    except (OSError, ValueError):
        return math.inf
