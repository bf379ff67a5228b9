"""Resize is linear and treats each dimension alone, so it can be asked for its own matrix."""

import onnx_ir as ir

from graphshard.autodiff.backward import Backward, gradient
from graphshard.autodiff.rules.contraction import as_matrix
from graphshard.autodiff.rules.indexing import add_at
from graphshard.graph.facts import constant_of, shape_of
from graphshard.graph.op import NoRule
from graphshard.sharding.size import Size

_SCALES, _SIZES = 2, 3


@gradient("Resize")
def _resize(op: Backward) -> list[ir.Value]:
    crops = op.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or op.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoRule("it crops or keeps the aspect ratio")
    b, dx, shape = op.b, op.dy, list(op.result_shape())
    scales = constant_of(op.input(_SCALES)) if _by_scales(op) else None
    for at, dim in enumerate(axis % op.rank() for axis in op.attribute("axes") or range(op.rank())):
        length = op.shape()[dim]
        if length == shape[dim] and (
            not _by_scales(op) or (scales is not None and scales[at] == 1)
        ):
            continue
        places = b.positions(length)
        if op.attribute("mode", "nearest") == "nearest":
            row = b.cast(b.reshape(places, [1, length]), ir.DataType.FLOAT)
            sources = b.cast(_resize_rows(op, row, 1, at, shape[dim]), ir.DataType.INT64)
            dx = add_at(b, dx, b.reshape(sources, [shape[dim]]), dim, length)
            shape[dim] = length
            continue
        identity = b.cast(b.Equal(b.positions(length, 0, 2), places), op.dtype())
        matrix = _resize_rows(op, identity, length, at, shape[dim])
        order = list(range(op.rank()))
        order[dim], order[-1], shape[dim] = order[-1], dim, length
        product = b.Gemm(as_matrix(b, b.transpose(dx, order)), matrix, transB=1)
        dx = b.transpose(b.reshape(product, [shape[axis] for axis in order]), order)
    return [dx]


def _by_scales(op: Backward) -> bool:
    return not op.has(_SIZES) or shape_of(op.input(_SIZES)) == (0,)


def _resize_rows(op: Backward, rows: ir.Value, count: Size, at: int, length: Size) -> ir.Value:
    """Resize each of `count` rows as the node resizes the dimension that it lists `at`."""
    b = op.b
    attributes = {name: value for name, value in op.node.attributes.items() if name != "axes"}
    if not _by_scales(op):
        return b.shaped([count, length], "Resize", rows, None, None, [count, length], **attributes)
    own = b.Gather(op.input(_SCALES), [at])
    scales = b.Concat(b.full([1], 1, ir.DataType.FLOAT), own, axis=0)
    return b.shaped([count, length], "Resize", rows, None, scales, **attributes)
