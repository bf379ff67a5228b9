"""What onnxruntime's CPU kernels hold beyond the tensors of a graph: copies, and scratch."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from graphshard.autodiff.ring import RING_GRADIENT
from graphshard.format import ops
from graphshard.lowering.weights import Holding, holding, readers_of
from graphshard.planner.costs import Costs
from graphshard.planner.ranks import ByRank, same
from graphshard.planner.stage import Stage
from graphshard.sharding.size import parse

_FLOAT_BYTES = 4
_PACKING = {"Attention", "FusedGemm", "FusedMatMul", "GRU", "Gemm", "LSTM", "MatMul"}
_PACKING |= {"DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits"}
_PACKING |= {"QAttention", "QGemm", "QLinearConv", "QLinearMatMul", "ConvTranspose"}
_LOOKUPS = {"Gather", "GatherBlockQuantized"}
# The optimizer makes another form of their weights, and frees the first only when it has done.
_REWRITTEN = {"Conv", "DequantizeLinear", "FusedConv"}
_SCALES = 2  # this operand of MatMulNBits is packed with a sum for each block
_ATTENTIONS = {"Attention", "GroupQueryAttention", "MultiHeadAttention", "QAttention"}
_RING_BLOCKS = 3  # the weights, their gradient, and what is being made of those
HEAD_COUNTS = "num_heads", "q_num_heads"


class Constants(NamedTuple):
    """The bytes of a stage's weights, and of what is folded from them."""

    running: ByRank
    loading: ByRank


def constant_bytes(costs: Costs, stage: Stage) -> Constants:
    stored = set(stage.weights)
    lengths = {name: costs.value_bytes(name) for name in stored}
    lengths |= {tensor.name: same(tensor.ByteSize()) for tensor in stage.inline}
    dtypes = {name: costs.tensor(name)[0] for name in lengths}
    for node in stage.folded:
        for name in node.output:
            if name in costs.values:
                lengths[name], dtypes[name] = costs.value_bytes(name), costs.tensor(name)[0]
            elif node.input:  # weights that lowering has joined
                lengths[name] = sum(
                    (lengths[each] for each in node.input if each in lengths), same(0)
                )
                dtypes[name] = dtypes.get(node.input[0], 0)
    sources = {name for node in stage.folded for name in node.input}
    running = loading = largest = same(0)
    for name, readers in readers_of(stage.graph, lengths).items():
        length, dtype = lengths[name], dtypes.get(name, 0)
        made, kept = _copies(name, readers, dtype, length)
        running = running + length * (made + kept)
        is_rewritten = any(node.op_type in _REWRITTEN for node in readers)
        # A mapping is not resident until it is read. The optimizer frees what it reads at its end.
        in_heap = kept * (is_rewritten or name not in stored)
        read = (made > 0) * (widening(dtype) > 1) | (is_rewritten or name in sources)
        loading = loading + length * (made + in_heap + read)
        largest = np.maximum(largest, length * widening(dtype) * (made > 0))
    # A weight is there twice while it is packed.
    return Constants(running, loading + largest)


def widening(dtype: int) -> int:
    """The CPU computes float16 as float32."""
    return 2 if dtype == onnx.TensorProto.FLOAT16 else 1


def _copies(
    name: str, readers: Sequence[onnx.NodeProto], dtype: int, length: ByRank
) -> tuple[ByRank, bool]:
    """How many times a constant's bytes its copies take, and whether it stays beside them."""
    packing = [node for node in readers if node.op_type in _PACKING and name != node.input[0]]
    packed = sum(1 + (n.op_type == "MatMulNBits" and name == n.input[_SCALES]) for n in packing)
    lookups = sum(node.op_type in _LOOKUPS for node in readers)
    others, times = len(readers) > len(packing) + lookups, widening(dtype)
    made = same((packed + (others and times > 1)) * times)
    for each in set(length):
        if holding(readers, dtype, each) is Holding.SHARED:
            made = np.where(length == each, 0, made)
    return made, bool(lookups or (others and times == 1) or (readers and not all(made)))


def scratch_bytes(costs: Costs, node: onnx.NodeProto) -> ByRank | int:
    """What a node takes only while it runs."""
    if node.op_type in _ATTENTIONS:
        return _attention(costs, node)
    if node.op_type == RING_GRADIENT:  # only a sketch still has the node
        totals, keys = costs.value_bytes(node.input[-2]), _dims(costs, node.input[2])[-2]
        blocks: ByRank = _RING_BLOCKS * totals * keys
        return blocks
    if node.op_type in ("ConvInteger", "ConvTranspose"):
        return _patches(costs, node)
    # Along any dimension but the first, a collective puts its parts in order in a copy.
    dims = (each.i for each in node.attribute if each.name.endswith("dim"))
    if node.domain == ops.DOMAIN and node.op_type in ops.COLLECTIVES and any(dims):
        return np.maximum(costs.value_bytes(node.input[0]), costs.value_bytes(node.output[0]))
    return 0


def _dims(costs: Costs, name: str) -> list[ByRank]:
    return [np.maximum(costs.sizes(size), 0) for size in costs.tensor(name)[1]]


def _patches(costs: Costs, node: onnx.NodeProto) -> ByRank | int:
    """These convolutions spell out the patches of a whole image."""
    transposed = node.op_type == "ConvTranspose"
    places = _dims(costs, node.input[0] if transposed else node.output[0])[2:]
    patch = _dims(costs, node.input[1])[1:]
    return math.prod([*places, *patch], start=same(_FLOAT_BYTES if transposed else 1))


def _attention(costs: Costs, node: onnx.NodeProto) -> ByRank | int:
    """Queries, keys, values and the result by head, and all scores and their mask."""
    result = _dims(costs, node.output[0])
    if len(result) < 3:
        return 0
    by_head: ByRank = 4 * _FLOAT_BYTES * math.prod(result, start=same(1))
    if _works_in_tiles(costs, node):
        return by_head
    projects = bool(node.domain) and node.op_type in ("Attention", "QAttention")
    holders = (*node.output[1:2], *node.input[1 : 1 + (not projects)], node.output[0])
    keys = next(dims[-2] for name in holders if len(dims := _dims(costs, name)) > 2)
    heads = result[1] if len(result) == 4 else _heads(costs, node)
    scores = _FLOAT_BYTES * result[0] * (heads + 1) * result[-2] * keys
    total: ByRank = by_head + scores
    return total


def _works_in_tiles(costs: Costs, node: onnx.NodeProto) -> bool:
    """Whether the kernel is flash attention, which holds no scores."""
    if costs.tensor(node.output[0])[0] != onnx.TensorProto.FLOAT:
        return False
    settings = {each.name for each in node.attribute if each.i > 0 or each.f}
    if node.op_type == "GroupQueryAttention":
        unusual = settings & {"qk_output", "smooth_softmax", "softcap"}
        return not (unusual or any(node.input[10:]))
    plain = not ("unidirectional" in settings or any([*node.input[4:], *node.output[1:]]))
    return node.op_type == "MultiHeadAttention" and plain


def _heads(costs: Costs, node: onnx.NodeProto) -> ByRank:
    counts = {each.name: str(each.i) for each in node.attribute}
    counts |= json.loads(ops.metadata(node).get(ops.RANK_ATTRIBUTES, "{}"))
    return costs.sizes(parse(next((counts[name] for name in HEAD_COUNTS if name in counts), "1")))
