"""How far rounding alone moves a model's outputs: the original, run with its sums nudged."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node, make_tensor, make_tensor_value_info

from graphshard.format import ops
from graphshard.format.files import read_model
from graphshard.format.merge import unused_stem
from graphshard.format.sharded import ShardedModel
from graphshard.input_sizes import Arrays
from graphshard.report.compare import MASK_SIZE, QUANTIZED_OP
from graphshard.report.stock import Stock

# The ops whose results depend on the order of a sum.
_SUMS = re.compile(r"MatMul|Gemm|Conv|Einsum|Attention|Norm|Softmax|Sum|Mean|Average|ReduceL")
# The ops that turn a small change of an operand into a large one.
_STEPS = re.compile(r"Arg|TopK|Hardmax|Round|Floor|Ceil|Sign|Greater|Less|NonMax|Threshold|MoE")
# For each type, the relative nudge of a sum and of a step's operand. The latter is far above any
# real error, so that a few runs tip every near tie.
_NUDGES: dict[int, tuple[float, float]] = {
    TensorProto.DOUBLE: (2e-15, 4e-14),
    TensorProto.FLOAT: (1e-6, 2e-5),
    TensorProto.FLOAT16: (1e-3, 4e-3),
    TensorProto.BFLOAT16: (8e-3, 3e-2),
}
_POOL = 65521  # random numbers that a run's nudges are drawn from; a prime, to suit any shape
_RUNS = 8


def nudged_outputs(source: Path, sharded: ShardedModel, inputs: Arrays) -> Iterator[dict[str, Any]]:
    """The original's outputs, with other seeded nudges each time. Needs opset 11."""
    model = read_model(source)
    # ONNX's inference stops at contrib ops, but the sharded model declares its types.
    types = {v.name: v.type.tensor_type.elem_type for v in ops.values(sharded.proto.graph)}
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    nudges = _nudges(model.graph, types)
    pool, random = f"{unused_stem(model.graph)}/pool", np.random.default_rng(0)
    model.graph.input.append(make_tensor_value_info(pool, TensorProto.FLOAT, [_POOL]))
    for graph in reversed(list(ops.graphs(model.graph))):  # a node's copy takes its subgraphs along
        nodes = []
        for node in graph.node:
            nodes.append(copy := ops.copy(node))
            for at, name in enumerate(node.output):
                if name in nudges:
                    copy.output[at] = f"{pool}/{name}/exact"
                    start = int(random.integers(_POOL))
                    nodes += _nudging(name, types[name], nudges[name], pool, start, opset)
        del graph.node[:]
        graph.node.extend(nodes)
    # Fused kernels round in their own way, and a collective can keep nodes from fusing.
    session = Stock(source, model, fuse=False)
    del model  # which may hold every weight
    for numbers in random.uniform(-1, 1, (_RUNS // 2, _POOL)).astype(np.float32):
        for signed in numbers, -numbers:  # one of the two tips each tie
            yield session.run(inputs | {pool: signed})


def _nudges(graph: onnx.GraphProto, types: Mapping[str, int]) -> dict[str, float]:
    nudges: dict[str, float] = {}
    for node in ops.walk(graph.node):
        if _SUMS.search(node.op_type):
            nudges |= {n: _NUDGES[types[n]][0] for n in node.output[:1] if types.get(n) in _NUDGES}
        truncates = node.op_type == "Cast" and types.get(node.output[0]) not in _NUDGES
        if truncates or _STEPS.search(node.op_type) or QUANTIZED_OP.search(node.op_type):
            nudges |= {n: _NUDGES[types[n]][1] for n in node.input[:2] if types.get(n) in _NUDGES}
    return nudges


def _nudging(
    result: str, dtype: int, share: float, pool: str, start: int, opset: int
) -> Iterator[onnx.NodeProto]:
    """Nodes that move each element by up to `share` of its own size and the mean size together.

    Whole numbers stay, since they are sizes, masks and zeros, which no rounding moves.
    """
    wide, own = dtype if dtype == TensorProto.DOUBLE else TensorProto.FLOAT, f"{pool}/{result}/"

    def node(op: str, *names: str, **attributes: Any) -> onnx.NodeProto:
        *inputs, output = (name if name == pool else own + name for name in names)
        return make_node(op, inputs, [output], **attributes)

    for name, number in ("zero", 0), ("share", share), ("mask", MASK_SIZE):
        yield node("Constant", name, value=make_tensor("", wide, [], [number]))
    for name, number in ("start", start), ("one", 1), ("period", _POOL):
        yield node("Constant", name, value=make_tensor("", TensorProto.INT64, [], [number]))
    yield node("Cast", "exact", "x", to=wide)

    yield node("Size", "x", "count")
    yield node("Add", "start", "count", "stop")
    yield node("Range", "start", "stop", "one", "places")
    yield node("Mod", "places", "period", "indices")
    yield node("Gather", pool, "indices", "drawn")
    yield node("Shape", "x", "shape")
    yield node("Reshape", "drawn", "shape", "shaped", allowzero=1 if opset >= 14 else None)
    yield node("Cast", "shaped", "random", to=wide)

    yield node("Abs", "x", "size")
    yield node("Less", "size", "mask", "ordinary")
    yield node("Where", "ordinary", "size", "zero", "counted")
    yield node("ReduceMean", "counted", "mean", keepdims=0)
    yield node("Add", "size", "mean", "sizes")
    yield node("Mul", "sizes", "share", "reach")
    yield node("Mul", "reach", "random", "nudge")
    yield node("Add", "x", "nudge", "moved")

    yield node("Floor", "x", "floor")
    yield node("Greater", "x", "floor", "inexact")
    yield node("Where", "inexact", "moved", "x", "y")
    yield make_node("Cast", [f"{own}y"], [result], to=dtype)
