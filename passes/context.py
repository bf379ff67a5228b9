"""What a pass is, and what every pass may read."""

import abc
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, dataclass_transform

from graphshard.graph.program import Program
from graphshard.plan.syntax import Plan


class GraphState(Enum):
    """How far a graph has come."""

    LOADED = auto()
    CANONICAL = auto()
    SIZED = auto()  # every value has a symbolic shape
    FOLDED = auto()  # no node reads the shape of a tensor that may be split
    BOUND = auto()  # every node has its rule, so none may be added until the reshards are
    ANNOTATED = auto()
    PROPAGATED = auto()
    LAID_OUT = auto()  # every value and every use has its spec
    RESHARDED = auto()
    LOWERED = auto()  # the collectives are in, and shapes are still global
    LOCAL = auto()
    SCHEDULED = auto()
    PLACED = auto()
    CONNECTED = auto()


@dataclass(frozen=True)
class Context:
    program: Program
    plan: Plan
    warnings: list[str] = field(default_factory=list)
    # The names of the weights that change between runs, and of the outputs that stay on the ranks
    # as they are made, sharded or partial.
    resident: set[str] = field(default_factory=set)
    # The inputs that a typical run feeds. With None, all that have a default become constants.
    fed: frozenset[str] | None = None


@dataclass_transform(eq_default=False)
@dataclass(eq=False)
class Pass(abc.ABC):
    """Changes a graph in place, or finds something out about it.

    Each subclass is a dataclass. Its fields are the earlier results that it reads, by type, and
    `run` returns those that it hands on: none, one or a tuple.
    """

    context: Context

    name: ClassVar[str]
    requires: ClassVar[GraphState]
    ensures: ClassVar[GraphState | None] = None  # None leaves the state as it is

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False)

    def __post_init__(self) -> None:
        self.program, self.plan = self.context.program, self.context.plan
        self.graph, self.mesh = self.program.graph, self.plan.mesh
        self.warn = self.context.warnings.append

    @abc.abstractmethod
    def run(self) -> object: ...
