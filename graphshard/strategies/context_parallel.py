"""The `cp` strategy: split what attention takes as its queries, or a convolutional model's rows."""

from collections.abc import Iterator, Sequence

from graphshard.analysis.attention import find_attention
from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.images import Convolution, find_convolutions, overlapping_share
from graphshard.analysis.structure import Structure
from graphshard.graph.op import Op, op_name
from graphshard.plan.constraints import Constraints
from graphshard.sharding.size import product
from graphshard.sharding.spec import make_splits

AXIS = "cp"
ADVICE = "dp or tp, or a plan entry that names the dimension to split"
Run = tuple[Dimension, ...]
# With less of its weights in convolutions, a model with attention is a transformer.
_CONVOLUTIONAL_SHARE = 0.1


def seed(structure: Structure, constraints: Constraints, axes: Sequence[str]) -> None:
    attended = dict.fromkeys(filter(None, _attended(structure)))
    convolutions = list(find_convolutions(structure))
    if _is_convolutional(structure, convolutions, has_attention=bool(attended)):
        heights = _seed_heights(structure, constraints, axes, convolutions)
        # Attention among an image's pixels follows its rows.
        runs = [run for run in attended if heights.isdisjoint(run)]
    else:
        runs = list(attended) or _sequence(structure)
    for run in [*runs, *_joined_into(structure, set(runs))]:
        constraints.seed(structure.dimensions, run, axes)


def _is_convolutional(
    structure: Structure, convolutions: list[Convolution], *, has_attention: bool
) -> bool:
    if has_attention:
        return overlapping_share(structure, convolutions) >= _CONVOLUTIONAL_SHARE
    if any(convolution.is_planar for convolution in convolutions):
        return True
    # A state-space model has tokens. In a vocoder's [batch, channels, samples], those are channels.
    tokens = (factor for run in _sequence(structure) for factor in run)
    return bool(convolutions) and all(structure.usage[factor].produced_at for factor in tokens)


def _seed_heights(
    structure: Structure,
    constraints: Constraints,
    axes: Sequence[str],
    convolutions: list[Convolution],
) -> set[Dimension]:
    runs: dict[Run, None] = {}
    planar = [convolution for convolution in convolutions if convolution.is_planar]
    for convolution in planar or convolutions:
        sharding, dim = convolution.sharding, convolution.height
        for image in sharding.operands[0].value, sharding.results[0].value:
            if run := tuple(structure.dimensions.of(image)[dim]):
                length = product(factor.size for factor in run)
                constraints.add(image, make_splits(constraints.mesh, dim, axes, 1, length), run[0])
                runs[run] = None
        # Left to itself, a convolution of an image that every rank has would run whole.
        port = sharding.operands[0]
        splits = sharding.project(port, constraints.of(port.value))
        own = (split for split in splits if split.axis in axes)
        constraints.layouts[sharding] = constraints.layout(sharding).merging(own)
    # An enlarged height is (rows)(copies), and is cut as one.
    for run in sorted(runs, key=len, reverse=True):
        constraints.seed(structure.dimensions, run, axes)
    return {factor for run in runs for factor in run}


def _attended(structure: Structure) -> Iterator[Run]:
    """Each attention's queries, and its keys where they are as many."""
    for attention in find_attention(structure):
        queries, keys = (
            [
                tuple(structure.dimensions.of_label(attention.sharding, label))
                for label in sorted(labels)
            ]
            for labels in (attention.queries, attention.keys)
        )
        for run in queries[-1:]:  # an earlier label counts the heads of a group
            yield run
            length = product(factor.size for factor in run)
            yield from (other for other in keys if product(f.size for f in other) == length)


def _sequence(structure: Structure) -> list[Run]:
    """In a model without attention, the middle of an output such as [batch, tokens, width]."""
    tables = map(structure.dimensions.of, structure.graph.outputs)
    return [tuple(table[-2]) for table in tables if len(table) > 2 and table[-2]][:1]


def _joined_into(structure: Structure, runs: set[Run]) -> Iterator[Run]:
    """The streams, such as text and image, that are concatenated to be attended together."""
    of = structure.dimensions.of
    for sharding in structure.op_shardings:
        if op_name(sharding.node) == "Concat" and (table := of(sharding.results[0].value)):
            axis = Op(sharding.node).attribute("axis")
            if tuple(table[axis]) in runs:
                yield from (tuple(of(p.value)[axis]) for p in sharding.operands if of(p.value))
