"""The sizes of onnxruntime's fused int8 ops. They have no rules, and so run whole."""

from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import Dims, matmul_shape, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.contrib.attention import head_count


@size_rule("com.microsoft.DynamicQuantizeMatMul com.microsoft.MatMulIntegerToFloat")
def _matmul_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    return [matmul_shape(symbols, op.shape(0), op.shape(1))]


@size_rule("com.microsoft.QAttention")
def _attention_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    (batch, tokens, _), hidden, heads = op.shape(), op.shape(1)[1] // 3, head_count(op)
    past = op.shape(8)[3] if op.has(8) else 0
    keys = past if op.attribute("past_present_share_buffer") else past + tokens
    return [[batch, tokens, hidden], [2, batch, heads, keys, hidden // heads]]


@size_rule("com.microsoft.QEmbedLayerNormalization")
def _embedding_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    return [[*op.shape(), op.shape(2)[1]], [op.shape()[0]]]


@size_rule("com.microsoft.DynamicQuantizeLSTM")
def _lstm_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    (steps, batch, _), (directions, hidden, _) = op.shape(), op.shape(2)
    return [[steps, directions, batch, hidden], *[[directions, batch, hidden]] * 2]
