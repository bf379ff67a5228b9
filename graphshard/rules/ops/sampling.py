"""Ops that read an image at places given by another tensor, and so need its space whole."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.shard_index import own_index
from graphshard.rules.labels import Dim, dims
from graphshard.rules.local import Local
from graphshard.rules.ops.gather import read_own
from graphshard.rules.rule import Rule, rule

_POOLED: list[Dim] = ["region", "c", None, None]


@size_rule("GridSample")
def _grid_sample_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    return [[symbols.equate(op.shape()[0], op.shape(1)[0]), op.shape()[1], *op.shape(1)[1:-1]]]


@rule("GridSample")
def _grid_sample(op: Op) -> Rule:
    space = dims(op.rank() - 2)
    image = ["n", "c", *[None] * len(space)]
    return Rule([image, ["n", *space, None]], [["n", "c", *space]], fragile=True)


@size_rule("AffineGrid")
def _affine_grid_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    batch, _, *space = op.contents(1).flat
    batch = op.shape()[0] if batch is None else symbols.equate(batch, op.shape()[0])
    return [[batch, *space, len(space)]]


@rule("AffineGrid")
def _affine_grid(op: Op) -> Rule:
    _, *rest = op.sizes(1)
    return Rule(
        [["n", None, None]],
        [["n", *[None] * len(rest)]],
        local=lambda local: local.same(local.input(), [local.size("n"), *rest]),
        fragile=True,
    )


@size_rule("RoiAlign")
def _roi_align_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    regions = symbols.equate(op.shape(1)[0], op.shape(2)[0])
    pooled = (op.attribute(name, 1) for name in ("output_height", "output_width"))
    return [[regions, op.shape()[1], *pooled]]


@rule("RoiAlign")
def _roi_align(op: Op) -> Rule:
    def align(local: Local) -> Sequence[ir.Value]:
        images = own_index(local, local.input(2), "n")

        def read() -> Sequence[ir.Value]:
            known = local.b.Max(images, 0) if local.axes("n") else images
            return local.same(*local.inputs[:2], known)

        return read_own(local, ["n"], images, [local.size("region"), 1, 1, 1], read)

    operands: list[list[Dim]] = [["n", "c", None, None], ["region", None], ["region"]]
    return Rule(operands, [_POOLED], reduced="n", crossed="n", local=align, fragile=True)


@rule("MaxRoiPool")
def _max_roi_pool(op: Op) -> Rule:
    return Rule([[None, "c", None, None], ["region", None]], [_POOLED], fragile=True)
