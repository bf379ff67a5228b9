"""A mesh with its predicted time and memory, and the planner's choice among such."""

from dataclasses import dataclass
from typing import NamedTuple

from graphshard.format.files import PathLike
from graphshard.plan.syntax import Plan
from graphshard.sharding import Mesh


@dataclass(frozen=True)
class Candidate:
    """Times are those of one run or training step. Bytes are the fullest rank's."""

    mesh: Mesh
    computing: float
    communicating: float
    waiting: float  # for a pipeline to fill and drain
    weight_bytes: int  # in training, with the optimizer's state
    activation_bytes: int  # at the peak; in training, with the gradients
    overhead_bytes: int  # the process, and onnxruntime's copies, scratch and gaps
    batch: int
    compiled: bool = False  # its figures were counted on the sharded model, and not sketched
    verdict: str = ""  # "chosen", or why not

    @property
    def seconds(self) -> float:
        return self.computing + self.communicating + self.waiting

    @property
    def memory(self) -> int:
        """The peak resident size."""
        return self.weight_bytes + self.activation_bytes + self.overhead_bytes


@dataclass(frozen=True)
class Choice:
    """`candidates` begins with the chosen one, whose mesh `plan` has. Then come the fastest."""

    plan: Plan
    candidates: list[Candidate]
    objective: str
    memory: int | None
    cluster: PathLike | None
    sizes: dict[str, int]
    assumed: list[str]  # the dimensions whose size nobody gave
    warnings: list[str]
    recompute: bool = False  # the candidates are priced with training's recomputation

    @property
    def mesh(self) -> Mesh:
        return self.plan.mesh

    @property
    def peak(self) -> int:
        return self.candidates[0].memory


class Spent(NamedTuple):
    """Seconds."""

    computing: float
    communicating: float


def pipelined(
    slowest: Spent, all_stages: float, parts: int, closing: Spent, *, stays_full: bool
) -> tuple[float, float, float]:
    """Computing, communicating and waiting, from the times of one of `parts` micro-batches.

    >>> pipelined(Spent(3, 1), 10, 5, Spent(0, 2), stays_full=False)
    (15, 7, 6)
    """
    return (
        parts * slowest.computing + closing.computing,
        parts * slowest.communicating + closing.communicating,
        0 if stays_full else max(all_stages - sum(slowest), 0),
    )
