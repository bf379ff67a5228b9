"""What each rank of a sharded model holds, computes and sends."""

import re
from dataclasses import asdict, dataclass
from typing import Any

from graphshard.format import ops
from graphshard.format.manifest import Fallback
from graphshard.report.why import Answer
from graphshard.report.words import grouped
from graphshard.sharding import Mesh


@dataclass(frozen=True)
class RankShare:
    rank: int
    weight_bytes: int
    activation_bytes: int  # at the peak
    flops: int
    files: list[str]

    @property
    def memory_bytes(self) -> int:
        return self.weight_bytes + self.activation_bytes


@dataclass(frozen=True)
class CollectiveInfo:
    """A communicating node. It takes `value` from the spec `source` to the spec `target`."""

    op: str
    axes: list[str]
    value: str
    bytes: int  # of its operands on the first rank that runs it
    seconds: float  # as predicted for the cluster
    source: str
    target: str
    stages: list[int]  # the pipeline stages that run it


@dataclass(frozen=True)
class Explanation:
    """`weight_bytes` and `flops` are the unsharded model's. `sizes` are those of its symbols."""

    mesh: Mesh
    sizes: dict[str, int]
    assumed: list[str]  # the symbols whose size nobody gave
    weight_bytes: int
    flops: int
    ranks: list[RankShare]
    weights: dict[str, str]  # each weight's spec
    collectives: list[CollectiveInfo]
    fallbacks: list[Fallback]
    locations: dict[str, dict[str, Any]]
    why: Answer | None = None

    def alike_ranks(self) -> list[list[RankShare]]:
        return grouped(self.ranks, lambda r: (r.weight_bytes, r.flops, r.activation_bytes))

    def alike_collectives(self) -> list[list[CollectiveInfo]]:
        """The dearest in all come first. A Recv counts as part of its Send."""
        sent = (each for each in self.collectives if each.op != ops.RECV)
        groups = grouped(sent, lambda c: (c.op, *c.axes, c.bytes, c.source, c.target))
        return sorted(groups, key=lambda group: -len(group) * group[0].seconds)

    def alike_fallbacks(self) -> list[list[Fallback]]:
        # Each reason may name its node's own operand.
        return grouped(self.fallbacks, lambda f: (f.op, re.sub(r"'[^']*'", "", f.reason)))

    def to_dict(self) -> dict[str, Any]:
        """What `explain --json` prints."""
        return vars(self) | {
            "mesh": dict(self.mesh),
            "ranks": list(map(asdict, self.ranks)),
            "collectives": list(map(asdict, self.collectives)),
            "fallbacks": list(map(asdict, self.fallbacks)),
            "why": self.why and self.why.to_dict(),
        }
