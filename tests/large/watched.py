"""What lives on the ranks of a test that looks at their memory."""

import re
from pathlib import Path

from graphshard.runtime.inference import Inference


class Watched(Inference):
    def places(self):
        """Where rank 0 holds each kept value, and its shape there."""
        return [(held.value.ctypes.data, held.value.shape) for held in self._kept.values()]

    def resident(self):
        return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])
