"""Quicker forms of nodes, against the nodes themselves in stock onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

from graphshard import Mesh
from graphshard.format import ops
from graphshard.format.manifest import Manifest
from graphshard.lowering.program import lower
from tests.harness import assert_same, make_model, run_stock


def lowered_ops(model, feed):
    program = lower(model, Manifest(Mesh("x=1")), 0).model
    assert program.opset_import.pop().domain.startswith(ops.DOMAIN)
    assert_same(run_stock(program, feed), run_stock(model, feed), 1e-6)
    return [node.op_type for node in program.graph.node]


@pytest.mark.parametrize(
    ("results", "operands", "expected"),
    [
        ("y", "x, skip, scale", ["Add", "LayerNormalization"]),
        ('y, "", "", z', 'x, skip, scale, "", bias', ["Add", "Add", "LayerNormalization"]),
        ('y, "", "", z', "x, row, scale, shift, bias", ["Add", "Add", "LayerNormalization"]),
        ("y, mean", "x, skip, scale, shift", ["SkipLayerNormalization"]),
    ],
)
def test_a_skip_norm_is_spelled_out(results, operands, expected):
    shapes = {"x": "2, 3, 8", "skip": "2, 3, 8", "row": "3, 8"}
    inputs = (f"float[{shapes.get(n, 8)}] {n}" for n in operands.split(", ") if n != '""')
    outputs = "float[2, 3, 8] y" + ", float[2, 3, 8] z" * ("z" in results)
    text = f"""g ({", ".join(inputs)}) => ({outputs}) {{
        {results} = com.microsoft.SkipLayerNormalization ({operands})
    }}"""
    assert lowered_ops(*make_model(text)) == expected


@pytest.mark.parametrize(
    ("extras", "level_of_v", "products"), [(False, 4, 1), (True, 4, 1), (False, 1, 3)]
)
def test_an_attentions_quantized_projections_become_one(extras, level_of_v, products):
    random, declared, nodes, feed = np.random.default_rng(0), [], [], {}
    for name, width, level in ("q", 32, 4), ("k", 16, 4), ("v", 16, level_of_v):
        declared += [f"uint8[{width}, 3, 16] w{name}", f"float[{width}, 3] s{name}"]
        declared += [f"uint8[{2 * width}] z{name}", f"float[{width}] b{name}"]
        feed[f"w{name}"] = random.integers(256, size=(width, 3, 16))
        feed[f"z{name}"] = random.integers(256, size=2 * width)
        feed[f"s{name}"] = random.random((width, 3)) / 50
        operands = f"x, w{name}, s{name}" + f', z{name}, "", b{name}' * extras
        nodes.append(
            f"{name} = com.microsoft.MatMulNBits "
            f"<K = 96, N = {width}, block_size = 32, accuracy_level = {level}> ({operands})"
        )
    text = f"""g (float[1, 5, 96] x, {", ".join(declared)}) => (float[1, 5, 32] y)
    <int32[1] last = {{4}}, int32 total = {{5}}> {{
        {" ".join(nodes)}
        y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1> (q, k, v, "", "", last, total)
    }}"""
    weights = [each.split()[-1] for each in declared]
    assert lowered_ops(*make_model(text, weights, feed)).count("MatMulNBits") == products


def test_onnxruntime_keeps_a_float16_table_as_it_is(tmp_path):
    text = """g (int64[3] ids, float16[50, 8] table) => (float16[3, 8] y) {
        at = Abs (ids)  rows = Gather (table, at)  y = Add (rows, rows) }"""
    model, feed = make_model(text, "table", {"ids": np.array([4, -7, 49])})
    assert lowered_ops(model, feed).count("Cast") == 2
    program, options = lower(model, Manifest(Mesh("x=1")), 0).model, onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(program.SerializeToString(), options)
    (table,) = onnx.load(tmp_path / "optimized.onnx").graph.initializer
    assert table.data_type == onnx.TensorProto.FLOAT16
