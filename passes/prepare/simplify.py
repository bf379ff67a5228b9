"""Replace exporters' idioms that hide how dimensions correspond.

    ij = Concat (Range (batch), Range (seq))
    y  = GatherND (mask, ij)             →     y = Reshape (mask, [batch, 1, 1, seq])

Each rewrite returns the node's new result, or None where its idiom is absent.
"""

from collections.abc import Callable
from contextlib import suppress

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import all_nodes, shape_of
from graphshard.graph.modes import draws
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.program import replace_value
from graphshard.graph.upgrade import SPANS_TRAILING_DIMS
from graphshard.passes.context import GraphState, Pass
from graphshard.rules.ops.normalization import spell_out_batch_statistics
from graphshard.sharding.size import product


class Simplify(Pass):
    name = "simplify"
    requires = GraphState.SIZED

    def run(self) -> None:
        measured = self.program.symbols.measured()
        for node in list(all_nodes(self.graph)):
            if SPANS_TRAILING_DIMS in node.meta:
                _flatten_old_softmax(Builder(self.program, node), node)
            if op_name(node) == "Mul":
                _shield_mixed_norm(Builder(self.program, node), Op(node))
            rewrite, old = REWRITES.get(op_name(node)), node.outputs[0]
            if rewrite is None or old in measured:
                continue
            with suppress(NoRule):
                b = Builder(self.program, node)
                if (new := rewrite(b, Op(node))) is not None:
                    new = new if new.producer() in b.nodes else b.Identity(new)
                    replace_value(old, new)


def _keep_dropout(b: Builder, op: Op) -> ir.Value | None:
    """onnxruntime removes an inner Dropout whose mask nothing reads, even in training mode."""
    read = any(mask.uses() or mask.is_graph_output() for mask in op.outputs[1:])
    if read or not draws(op.node):
        return None
    dropped, mask = b.node("Dropout", op.inputs, op.node.attributes, results=2)
    return b.where(mask, dropped, 0)


def _flatten_old_softmax(b: Builder, node: ir.Node) -> None:
    """Before opset 13, a Softmax spans all dimensions from its axis on.

    The meaning depends on this, so unlike the rewrites below it applies whatever is known.
    """
    op = Op(node)
    x, axis = op.input(), op.attribute("axis")
    shape = shape_of(x)
    if axis == -1 or (shape is not None and axis == len(shape) - 1):
        return
    if shape is None:
        flat, target = b.Flatten(x, axis=axis), b.Shape(x)
    else:
        flat, target = b.reshape(x, [*shape[:axis], product(shape[axis:])]), b.value(shape)
    node.replace_input_with(0, b.node(op.type, [flat], {"axis": -1})[0])
    node.resize_inputs(2)
    node.replace_input_with(1, target)
    node.op_type = "Reshape"
    node.attributes.clear()
    node.attributes.add(ir.AttrInt64("allowzero", 1))


def _tied_projection(b: Builder, op: Op) -> ir.Value | None:
    """onnxruntime would fold the Transpose of a tied table into a second table."""
    table = _flipped_table(op.input(1))
    if table is None or not op.dtype().is_floating_point():
        return None
    rows = b.reshape(op.input(0), [product(op.shape()[:-1]), op.shape()[-1]])
    return b.reshape(b.Gemm(rows, table, transB=1), op.result_shape())


def _tied_lookup(b: Builder, op: Op) -> ir.Value | None:
    """The same, where it is the look-up that reads the Transpose."""
    table = _flipped_table(op.input())
    if table is None or op.axis():
        return None
    columns = b.Gather(table, op.input(1), axis=1)
    b.nodes[-1].metadata_props.update(op.node.metadata_props)
    return b.Transpose(columns, perm=[*range(1, op.rank(1) + 1), 0])


def _flipped_table(value: ir.Value) -> ir.Value | None:
    """The matrix that `value` is the Transpose of, if that is a weight with other readers."""
    flip = _producer(value, "Transpose")
    if flip is None or flip.rank() != 2 or flip.attribute("perm", (1, 0))[0] != 1:
        return None
    table = flip.input()
    return table if table.is_initializer() and len(table.uses()) > 1 else None


def _gather_at_ranges(b: Builder, op: Op) -> ir.Value | None:
    """`data[arange(m)[:, None], arange(n)]` is the data itself, at most cut short and repeated."""
    stack = _producer(op.input(1), "Concat")
    grid = op.shape(1)[:-1]
    if op.attribute("batch_dims") or stack is None or stack.axis() != len(grid):
        return None
    found = [_counting_dim(stack.input(at)) for at in range(len(stack.inputs))]
    along = [dim for dim in found if dim is not None and dim < len(grid)]
    if len(set(along)) != op.shape(1)[-1] or len(along) != len(found):
        return None
    data = op.input(0)
    for axis, dim in enumerate(along):
        if op.shape()[axis] != grid[dim]:
            data = b.Gather(data, b.Range(0, grid[dim], 1), axis=axis)
    if along != sorted(along):
        order = sorted(range(len(along)), key=along.__getitem__)
        data = b.Transpose(data, perm=[*order, *range(len(along), op.rank())])
    spread = [size if dim in along else 1 for dim, size in enumerate(grid)]
    data = b.reshape(data, [*spread, *op.shape()[len(along) :]])
    return data if tuple(spread) == grid else b.Expand(data, op.result_shape())


def _counting_dim(value: ir.Value) -> int | None:
    """The dimension along which each element of `value` equals its index, if there is one."""
    if (source := value.producer()) is None or source.domain:
        return None
    op = Op(source)
    if op.type == "Range":
        return 0 if (op.sizes(0), op.sizes(2)) == ((0,), (1,)) else None
    keeps = op.type in ("Expand", "Identity", "Reshape", "Unsqueeze")
    if not keeps or (dim := _counting_dim(op.input())) is None:
        return None
    old, new = op.shape(), op.result_shape()
    if op.type == "Expand":
        moved = dim + len(new) - len(old)
        return moved if new[moved] == old[dim] else None
    outer = product(old[:dim])
    return next(
        (at for at, size in enumerate(new) if size == old[dim] and product(new[:at]) == outer), None
    )


def _shield_mixed_norm(b: Builder, op: Op) -> None:
    """Keep onnxruntime from fusing the Casts of a written-out layer norm into it.

    From opset 17 on it would refuse the node that it made, whose input and scale differ in type.
    A Sum of one operand is a copy that it neither removes nor looks through.
    """
    for at in range(2):
        unit = _producer(_before_cast(op.input(at)), "Div")
        centered = unit and _producer(_before_cast(unit.input()), "Sub")
        if not (unit and centered and _producer(unit.input(1), "Sqrt")):
            continue
        x, dtype = centered.input(), op.input(1 - at).dtype
        if not any(_producer(value, "Cast") for value in (x, unit.input(), op.input(at))):
            continue
        if x.dtype != dtype:
            op.node.replace_input_with(at, b.Sum(op.input(at)))
        elif _before_cast(x).dtype != dtype and (cast := x.producer()):
            # Here the norm can still be fused, without the Cast.
            early = Builder(b.program, cast)
            cast.replace_input_with(0, early.Cast(cast.inputs[0], **cast.attributes))
            cast.op_type = "Sum"
            cast.attributes.clear()


def _before_cast(value: ir.Value) -> ir.Value:
    cast = _producer(value, "Cast")
    return cast.input() if cast else value


def _producer(value: ir.Value, op_type: str) -> Op | None:
    source = value.producer()
    return Op(source) if source is not None and op_name(source) == op_type else None


REWRITES: dict[str, Callable[[Builder, Op], ir.Value | None]] = {
    "BatchNormalization": spell_out_batch_statistics,
    "Dropout": _keep_dropout,
    "Gather": _tied_lookup,
    "GatherND": _gather_at_ranges,
    "MatMul": _tied_projection,
}
