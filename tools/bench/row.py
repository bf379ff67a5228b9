"""What a benchmark is made of: rows, their contenders and their targets."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from tools.bench.workspace import Workspace

GRAPHSHARD = "graphshard"

Feed = dict[str, NDArray[Any]]
# One timed piece of work. It returns its outputs: arrays, or what numpy makes arrays of.
Run = Callable[[], Sequence[Any]]
Measure = Literal["time", "peak memory", "activation memory"]


class SelfTimed(list[Any]):
    """The outputs of a Run of which only a part counts, with that part's seconds."""

    def __init__(self, outputs: Sequence[Any], seconds: float) -> None:
        super().__init__(outputs)
        self.seconds = seconds


@dataclass(frozen=True)
class Contender:
    """One way to do a row's work, in processes of its own.

    `start` loads the model and yields a Run. It is pickled: use a `partial` of a module's function.
    Several `processes` each call it, and find RANK and the rest set as torchrun sets them.
    """

    start: Callable[[], AbstractContextManager[Run]]
    processes: int = 1


@dataclass(frozen=True)
class Target:
    """`subject` should be `at_least` times as fast as `peer`, or take `at_most` times as much.

    With neither bound, the speed-up is only reported.
    """

    peer: str
    at_least: float | None = None
    at_most: float | None = None
    measure: Measure = "time"
    subject: str = GRAPHSHARD

    def ratio(self, subject: float, peer: float) -> float:
        return peer / subject if self.at_most is None else subject / peer

    def is_met(self, ratio: float) -> bool | None:
        if self.at_most is not None:
            return ratio <= self.at_most
        return None if self.at_least is None else ratio >= self.at_least


@dataclass(frozen=True)
class Row:
    """One piece of work. `prepare` makes its files, and returns its contenders by name.

    Each does `warm_up` runs, of which the last must give the first contender's outputs, to within
    `tolerance` of each one's largest value. A tolerance of None is for work that has no outputs.
    """

    name: str
    title: str
    prepare: Callable[[Workspace], Mapping[str, Contender]]
    targets: Sequence[Target]
    rounds: int = 7
    warm_up: int = 2
    tolerance: float | None = 1e-4


class BenchError(Exception):
    """A row could not be measured, or its figures would mean nothing."""
