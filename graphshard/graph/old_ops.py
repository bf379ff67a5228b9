"""Ops that onnxruntime has only at old opsets, spelled in today's.

Each function returns the old node's results, or None where the node can stay as it is.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Draft
from graphshard.graph.op import Op

Results = Sequence[ir.Value] | None
_END = 2**63 - 1


def _times(b: Draft, x: ir.Value, factor: float) -> ir.Value:
    return b.Mul(x, b.CastLike(np.array(factor, np.float32), x))


def _affine(b: Draft, op: Op) -> Results:
    shift = b.CastLike(np.array(op.attribute("beta", 0), np.float32), op.input())
    return [b.Add(_times(b, op.input(), op.attribute("alpha", 1)), shift)]


def _image_scaler(b: Draft, op: Op) -> Results:
    bias = np.array(op.attribute("bias") or 0, np.float32).reshape(-1, 1, 1)
    return [b.Add(_times(b, op.input(), op.attribute("scale", 1)), b.CastLike(bias, op.input()))]


def _scaled_activation(b: Draft, op: Op) -> Results:
    activation = b.Tanh if op.type == "ScaledTanh" else b.Softplus
    inner = activation(_times(b, op.input(), op.attribute("beta")))
    return [_times(b, inner, op.attribute("alpha"))]


def _crop(b: Draft, op: Op) -> Results:
    left, top, right, bottom = op.attribute("border")
    ends = [-bottom or _END, -right or _END]
    if size := op.attribute("scale"):
        ends = [top + size[0], left + size[1]]
    return [b.Slice(op.input(), [top, left], ends, [2, 3])]


def _mean_variance_normalization(b: Draft, op: Op) -> Results:
    axes = [0, 1, 2, 3] if op.attribute("across_channels") else [0, 2, 3]
    if op.attribute("normalize_variance", 1):
        return [b.MeanVarianceNormalization(op.input(), axes=axes)]
    return [b.Sub(op.input(), b.ReduceMean(op.input(), axes))]


def _resize(b: Draft, op: Op) -> Results:
    """The nearest element is the one below where a Resize enlarges, and above where it shrinks."""
    x, scales, mode = op.input(0), op.input(1), op.attribute("mode", "nearest")

    def resize(x: ir.Value, scales: ir.Value | np.ndarray, rounding: str) -> ir.Value:
        form = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        return b.Resize(x, None, scales, mode=mode, **form)

    if mode != "nearest" or op.type == "Upsample":
        return [resize(x, scales, "floor")]
    if scales.const_value is None:
        one = np.ones((), np.float32)
        return [resize(resize(x, b.Min(scales, one), "ceil"), b.Max(scales, one), "floor")]
    known = scales.const_value.numpy()
    if (known < 1).any():
        x = resize(x, np.minimum(known, 1), "ceil")
    if (known > 1).any() or x is op.input():
        x = resize(x, np.maximum(known, 1), "floor")
    return [x]


def _dropout(b: Draft, op: Op) -> Results:
    """onnxruntime leaves the mask all false."""
    if not op.has_result(1):
        return None
    false = b.ConstantOfShape(b.Shape(op.input()), value=ir.tensor(np.zeros(1, bool)))
    return [b.Dropout(*op.inputs), false]


def _dropout_with_real_mask(b: Draft, op: Op) -> Results:
    results = _dropout(b, op)
    return results and [results[0], b.CastLike(results[1], op.input())]


def _batch_normalization(b: Draft, op: Op) -> Results:
    """More than one output means training. If it is not `spatial`, each element is a channel."""
    trains, spatial = len(op.outputs) > 1, op.attribute("spatial", 1)
    op.node.attributes.pop("spatial", None)
    if spatial and not trains:
        return None
    x, *others = map(op.input, range(5))
    if not spatial:
        x, others = b.Flatten(x), [b.Reshape(value, [-1]) for value in others]
    form = {**op.node.attributes, "training_mode": int(trains)}
    y, *running = b.node("BatchNormalization", [x, *others], form, results=3 if trains else 1)
    results = [y if spatial else b.Reshape(y, b.Shape(op.input()), allowzero=1), *running]
    if trains:
        rows = b.Reshape(x, [0, 0, -1])
        mean = b.ReduceMean(rows, [0, 2])
        centered = b.Sub(rows, mean)
        variance = b.ReduceMean(b.Mul(centered, centered), [0, 2], keepdims=0)
        epsilon = b.CastLike(np.array(op.attribute("epsilon", 1e-5), np.float32), x)
        results += [b.Reshape(mean, [-1]), b.Reciprocal(b.Sqrt(b.Add(variance, epsilon)))]
    return results


def _scan(b: Draft, op: Op) -> Results:
    """Every operand has a batch dimension, and each item may have a length: a Scan of Scans."""
    given = [value for value in op.inputs if value is not None]
    count, body = op.attribute("num_scan_inputs"), op.node.attributes.pop("body").as_graph()
    items = [ir.Value(name=b.program.name(f"{value.name}/item")) for value in given]
    graph = ir.Graph(items, [], nodes=[], name=b.program.name("item"))
    inner = Draft(b.program, graph, op.outputs[0].name)
    states, scanned = items[op.has(0) : -count], items[-count:]
    if op.has(0):
        length = inner.Reshape(items[0], [1])
        rest = inner.Sub(inner.Shape(scanned[0], end=1), length)
        scanned = [inner.Slice(value, [0], length) for value in scanned]
    directions = op.attribute("directions") or [0] * count
    form = {"body": body, "num_scan_inputs": count, "scan_input_directions": directions}
    ends = list(inner.node("Scan", [*states, *scanned], form, results=len(op.outputs)))
    if op.has(0):
        pads = inner.Concat([0], rest, axis=0)
        ends[len(states) :] = [inner.Pad(end, pads, None, [0]) for end in ends[len(states) :]]
    graph.outputs.extend(ends)
    form = {"body": graph, "num_scan_inputs": len(given)}
    return b.node("Scan", given, form, results=len(op.outputs))


# For each op, the opsets before which it is spelled out, and how. The first that applies counts.
OLD_OPS: dict[str, dict[int, Callable[[Draft, Op], Results]]] = {
    "Affine": {10: _affine},
    "BatchNormalization": {14: _batch_normalization},
    "Crop": {10: _crop},
    "Dropout": {10: _dropout_with_real_mask, 12: _dropout},
    "DynamicSlice": {10: lambda b, op: [b.Slice(*op.inputs)]},
    "ImageScaler": {10: _image_scaler},
    "MeanVarianceNormalization": {9: _mean_variance_normalization},
    "ParametricSoftplus": {10: _scaled_activation},
    "Resize": {11: _resize},
    "Scale": {10: lambda b, op: [_times(b, op.input(), op.attribute("scale", 1))]},
    "ScaledTanh": {10: _scaled_activation},
    "Scan": {9: _scan},
    "Upsample": {10: _resize},
}
