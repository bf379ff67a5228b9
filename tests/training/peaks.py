"""The ranks' peak resident size."""

from pathlib import Path

import numpy as np
import psutil


def growth(work):
    """By how many bytes `work` raises the peak of any process that this one has started."""

    def peaks():
        statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in processes)
        return np.array([1024 * int(s.partition("VmHWM:")[2].split()[0]) for s in statuses])

    processes = [p for p in psutil.Process().children(True) if p.status() != psutil.STATUS_ZOMBIE]
    before = peaks()
    work()
    return max(peaks() - before)
