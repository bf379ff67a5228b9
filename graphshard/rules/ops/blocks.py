"""Ops that repeat or move whole blocks, so that a dimension is a product of factors."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import Dim, Label, dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, product


@rule("Tile")
def _tile(op: Op) -> Rule:
    if 0 in op.result_shape():
        raise NoRule("its result is empty")
    copies: dict[Label, Size] = {f"copy {dim}": times for dim, times in enumerate(op.sizes(1))}

    def tile(local: Local) -> Sequence[ir.Value]:
        return local.same(local.input(), [local.size(copy) for copy in copies])

    tiled = [(copy, dim) for dim, copy in enumerate(copies)]
    return Rule([dims(op.rank())], [tiled], copies, linear=[0], local=tile)


@size_rule("DepthToSpace")
def _depth_to_space_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    (batch, channels, height, width), block = op.shape(), op.attribute("blocksize")
    return [[batch, symbols.divide(channels, block * block), height * block, width * block]]


@size_rule("SpaceToDepth")
def _space_to_depth_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    (batch, channels, *space), block = op.shape(), op.attribute("blocksize")
    return [[batch, channels * block * block, *(symbols.divide(size, block) for size in space)]]


@rule("DepthToSpace SpaceToDepth")
def _depth_and_space(op: Op) -> Rule:
    channels = ("c", "i", "j") if op.attribute("mode") == "CRD" else ("i", "j", "c")
    deep: list[Dim] = ["n", channels, "h", "w"]
    wide: list[Dim] = ["n", "c", ("h", "i"), ("w", "j")]
    operand, result = (deep, wide) if op.type == "DepthToSpace" else (wide, deep)
    block: dict[Label, Size] = dict.fromkeys("ij", op.attribute("blocksize"))
    return Rule([operand], [result], block, whole="ij", linear=[0])


@size_rule("Col2Im")
def _col2im_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    batch, packed, _ = op.shape()
    return [[batch, symbols.divide(packed, product(op.sizes(2))), *op.contents(1).flat]]


@rule("Col2Im")
def _col2im(op: Op) -> Rule:
    image: list[Dim] = ["n", "c", *[None] * (len(op.result_shape()) - 2)]
    return Rule([["n", ("c", "block"), None]], [image], whole=["block"], linear=[0], fragile=True)
