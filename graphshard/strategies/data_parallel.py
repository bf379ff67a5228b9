"""The `dp` strategy: split the batch."""

from collections.abc import Sequence

from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.structure import Structure
from graphshard.plan.constraints import Constraints

ADVICE = "an export with a dynamic batch, or tp or pp, which need no batch"


def seed(structure: Structure, constraints: Constraints, axes: Sequence[str]) -> None:
    constraints.seed(structure.dimensions, find_batch(structure), axes)


def find_batch(structure: Structure) -> list[Dimension]:
    """The leading factors of an input that reach the outputs.

    Where an op needs those whole and the next dimension is dynamic, the model is time-major.
    A fixed length that no product sees, such as a cache's count of layers, is no batch.
    """
    graph, dimensions = structure.graph, structure.dimensions
    tables = [table for value in graph.inputs if (table := dimensions.of(value))]
    multiplied = {
        port.value
        for sharding in structure.op_shardings
        if sharding.rule.flops
        for port in sharding.ports
    }

    def shares_work(run: list[Dimension]) -> bool:
        return not multiplied or any(not multiplied.isdisjoint(factor.holders) for factor in run)

    leading = [t[0] for t in tables if t[0] and (_is_dynamic(t[0]) or shares_work(t[0]))]
    second = [t[1] for t in tables if len(t) > 1 and t[0] and t[0][0].whole and _is_dynamic(t[1])]

    def merit(run: list[Dimension]) -> tuple[bool, bool, bool]:
        reaches_outputs = any(value in run[0].holders for value in graph.outputs)
        return not run[0].whole, reaches_outputs, _is_dynamic(run)

    best = max(leading + second, key=merit, default=[])
    # Of (2)(batch), as where the halves of a batch are told apart, only the batch.
    return (
        [factor for factor in best if not factor.whole][:1]
        if any(f.whole for f in best[:-1])
        else best
    )


def _is_dynamic(run: list[Dimension]) -> bool:
    return any(not isinstance(factor.size, int) for factor in run)
