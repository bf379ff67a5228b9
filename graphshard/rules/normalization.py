"""Ops that scale a tensor by statistics of some of its dimensions."""

from graphshard.graph.op import Op
from graphshard.rules.rule import Rule, dims, rule, trailing


@rule("Softmax LogSoftmax")
def _softmax(op: Op) -> Rule:
    labels = dims(op.rank())
    return Rule([labels], [labels], whole=[op.axis(-1)])


@rule("LayerNormalization RMSNormalization")
def _layer_normalization(op: Op) -> Rule:
    labels = dims(op.rank())
    across = range(op.axis(-1), op.rank())
    statistics = dims(op.rank(), dict.fromkeys(across))
    operands = [trailing(labels, len(shape)) for shape in op.shapes()]
    return Rule(operands, [labels, statistics, statistics], whole=across)
