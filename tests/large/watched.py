"""What lives on the ranks of a test that looks at their memory."""

import re
from pathlib import Path

from graphshard.runtime.execute.inference import Inference
from graphshard.training.worker.learner import Learner


class Watched(Inference):
    def places(self):
        """Where rank 0 holds each kept value, and its shape there."""
        return [(held.value.ctypes.data, held.value.shape) for held in self._kept.values()]

    def resident(self):
        return status("VmRSS")


class WatchedLearner(Learner):
    def growth(self):
        """For each rank, how far its peak has risen since the last call."""
        return self._rank.share(growth())


def status(field):
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


_marks = []


def growth():
    """How far this process's peak is above what was resident at the last call."""
    grown = status("VmHWM") - _marks.pop() if _marks else 0
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    _marks.append(status("VmRSS"))
    return grown
