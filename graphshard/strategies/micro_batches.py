"""Whether a batch can be cut into micro-batches with no change to the answer."""

import onnx_ir as ir

from graphshard.analysis.structure import Structure
from graphshard.graph.facts import contents_of, shape_of, values
from graphshard.graph.op import op_name
from graphshard.plan.constraints import Constraints
from graphshard.rules.op_sharding import Kind, OpSharding, shardable_shape
from graphshard.sharding import Mesh, ShardingSpec
from graphshard.sharding.size import Expr, Size, divide, product, symbols
from graphshard.strategies.data_parallel import find_batch

_MESH = Mesh("rows=2")
# The operands that only give a shape. Anywhere else, the size of the batch would be data.
_SHAPE_OPERANDS = {("Reshape", 1), ("Expand", 1), ("ConstantOfShape", 0)}
# Their local forms need to know where a shard starts.
_POSITIONAL = {"EyeLike", "Trilu"}
_KNOWN_DOMAINS = ("", "com.microsoft")


def free_batch(structure: Structure) -> str | None:
    """The symbol of the batch, if every op treats its rows one by one and all alike."""
    match find_batch(structure):
        case [factor] if symbols(factor.size) == {name := str(factor.size)}:
            constraints = Constraints(_MESH)
            constraints.seed(structure.dimensions, [factor], list(_MESH))
        case _:
            return None
    graph = structure.graph
    for value in (*graph.inputs, *graph.outputs):
        varying = [size for size in shape_of(value) or () if name in symbols(size)]
        if varying not in ([], [factor.size]):
            return None
    agree = all(_is_split_as_shaped(v, constraints.of(v), factor.size) for v in values(graph))
    return (
        name
        if agree and all(_is_free(s, constraints, name) for s in structure.op_shardings)
        else None
    )


def _is_split_as_shaped(value: ir.Value, spec: ShardingSpec, rows: Size) -> bool:
    """Whether a value grows with the batch just by the one factor that is the batch."""
    only_measured = all(user.op_type == "Shape" for user in value.consumers())
    if value.is_graph_input() and only_measured and shardable_shape(value) is not None:
        return True
    elements = product(size or 1 for size in shape_of(value) or ())
    rest = divide(elements, rows) if spec.splits else elements
    return rest is not None and str(rows) not in symbols(rest)


def _is_free(sharding: OpSharding, constraints: Constraints, symbol: str) -> bool:
    name = op_name(sharding.node)
    for port in sharding.operands:
        if _holds_size(port.value, symbol) and (name, port.position) not in _SHAPE_OPERANDS:
            return False
    if not (ports := [port for port in sharding.ports if constraints.of(port.value).splits]):
        return not any(_holds_size(port.value, symbol) for port in sharding.operands)
    splits = list(sharding.project(ports[0], constraints.of(ports[0].value)))
    if len(splits) != 1 or sharding.kinds[splits[0].dim] is not Kind.FREE:
        return False
    positional = name in _POSITIONAL or (name == "MaxPool" and len(sharding.results) > 1)
    if positional or (sharding.rule.local and sharding.node.domain not in _KNOWN_DOMAINS):
        return False
    if splits[0].dim in sharding.reduced | sharding.numbered(sharding.rule.queries):
        return False
    layout = sharding.unsplit(_MESH).merging(splits)
    return set(sharding.results) <= set(ports) and all(
        sharding.lift(port, layout) == constraints.of(port.value)
        for port in sharding.ports
        if port.shape is not None
    )


def _holds_size(value: ir.Value, symbol: str) -> bool:
    contents = contents_of(value)
    sizes = () if contents is None else contents.flat
    return any(isinstance(size, Expr) and symbol in symbols(size) for size in sizes)
