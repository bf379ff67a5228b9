"""The lowest held-out loss of a run so far, for `--keep-best` and `--patience`."""

import math
from dataclasses import dataclass


@dataclass
class Best:
    """A checkpoint keeps it."""

    measure: str | None  # tells apart the held-out data and the loss
    step: int | None = None
    loss: float | None = None
    kept: bool = False  # whether the ranks hold the weights of `step`
    waited: int = 0  # evaluations since

    def note(self, step: int, loss: float) -> bool:
        """Whether `loss` is the lowest. A tie is not."""
        improves = math.isfinite(loss) and (self.loss is None or loss < self.loss)
        if improves:
            self.step, self.loss, self.kept = step, loss, False
        self.waited = 0 if improves else self.waited + 1
        return improves
