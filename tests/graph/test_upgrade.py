"""Old opsets keep their meaning."""

import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from graphshard.graph.old_ops import OLD_OPS
from graphshard.graph.upgrade import OPSET
from tests.harness import assert_same, check, make_model, run_stock, shard


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "out = Clip <min = -0.5, max = 0.25> (x)"),
        (9, "out = Clip <max = 0.25> (x)"),
        (9, "out = Pad <pads = [0, 1, 0, 0, 1, 0, 2, 0], value = 1.5> (x)"),
        (9, "out = Slice <starts = [1, -3], ends = [3, 9], axes = [0, 3]> (x)"),
        (9, "out, at = TopK <k = 2> (x)"),
        (7, "out = Upsample <scales = [1.0, 1.0, 2.0, 3.0]> (x)"),
        (9, "s = Constant <value = float[4] {1, 1, 1.5, 2}> () out = Upsample (x, s)"),
        (10, "s = Constant <value = float[4] {1, 1, 0.6, 0.7}> () out = Resize (x, s)"),
        (
            10,
            's = Constant <value = float[4] {1, 1, 2, 1.5}> () out = Resize <mode = "linear"> (x, s)',
        ),
        (11, "out = Dropout <ratio = 0.5> (x)"),
        (11, "out = Softmax (x)"),
        (11, "out = LogSoftmax <axis = -2> (x)"),
        (11, "out = Hardmax <axis = 2> (x)"),
        (12, "out = Softmax <axis = 3> (x)"),
        (11, "a, out = Split <axis = 3> (x)"),
        (13, "a, out = Split <axis = 0> (x)"),
        (11, "u = Unsqueeze <axes = [1, -1]> (x) out = Squeeze (u)"),
        (13, "out = ReduceMax <axes = [0, -1], keepdims = 0> (x)"),
        (17, "out = ReduceMean (x)"),
    ],
)
@pytest.mark.parametrize("spec", ["x,...", "...,x"])
def test_old_form(opset, body, spec):
    check(f"g (float[4,3,5,6] x) => (out) {{ {body} }}", "x=2", f"x={spec}", opset=opset)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_an_old_softmax_of_unknown_rank(op):
    text = f"g (float[a,3,2] x) => (float[a,3,2] y) {{ s = Squeeze (x) y = {op} <axis = 1> (s) }}"
    check(text, "x=2", "x=x,...", opset=11, sizes={"a": 4})


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "out = Affine <alpha = 1.5, beta = -2.0> (x)"),
        (9, "out = Affine (x)"),
        (1, "out = Scale <scale = 0.25> (x)"),
        (8, "out = ImageScaler <scale = 0.5, bias = [0.1, 0.2, 0.3]> (x)"),
        (8, "out = ScaledTanh <alpha = 1.7, beta = 0.6> (x)"),
        (8, "out = ParametricSoftplus <alpha = 1.7, beta = 60.0> (x)"),
        (8, "out = ThresholdedRelu <alpha = 0.3> (x)"),
        (8, "out = Crop <border = [1, 2, 0, 1]> (x)"),
        (8, "out = Crop <border = [1, 2, 0, 0], scale = [2, 4]> (x)"),
        (
            9,
            "s = Constant <value = int64[1] {1}> () e = Add (s, s) out = DynamicSlice (x, s, e, e)",
        ),
        (8, "out = MeanVarianceNormalization (x)"),
        (8, "out = MeanVarianceNormalization <across_channels = 1> (x)"),
        (8, "out = MeanVarianceNormalization <normalize_variance = 0> (x)"),
        (8, "out = MeanVarianceNormalization <across_channels = 1, normalize_variance = 0> (x)"),
        (4, "out = Reshape <shape = [0, -1, 3]> (x)"),
        (6, "kept = Dropout <is_test = 1> (x) out = Relu (kept)"),
        (9, "kept, out = Dropout (x)"),
        (11, "kept, out = Dropout (x)"),
        (10, "s = Constant <value = float[4] {1, 1, 0.6, 1.7}> () out = Resize (x, s)"),
        (10, "c = Constant <value = float[4] {1, 1, 1.7, 0.6}> () s = Abs (c) out = Resize (x, s)"),
    ],
)
def test_an_op_that_later_opsets_lack(opset, body):
    check(f"g (float[4,3,5,6] x) => (out) {{ {body} }}", "x=2", "x=x,...", opset=opset)


def test_every_op_that_onnxruntime_has_only_at_old_opsets_is_lifted():
    cpu = (k for k in runtime.get_all_opkernel_def() if k.provider == "CPUExecutionProvider")
    kernels = {kernel.op_name for kernel in cpu if not kernel.domain}
    schemas = (s for s in runtime.get_all_operator_schema() if not s.domain)
    retired = {s.name for s in schemas if s.deprecated and s.since_version < OPSET}
    assert (retired & kernels) - OLD_OPS.keys() == {"Scatter"}  # which is only renamed


def test_what_follows_an_old_op_stays_split():
    text = """g (float[n,3,8,8] x, float[4,3,3,3] w) => (y) {
        s = ImageScaler <scale = 0.5, bias = [0.1, 0.2, 0.3]> (x)
        c = Crop <border = [1, 1, 1, 1]> (s)
        y = Conv (c, w)
    }"""
    sharded = check(text, "dp=2", weights="w", sizes={"n": 3}, opset=8)
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])


@pytest.mark.parametrize(
    ("opset", "shape", "node", "outputs"),
    [
        (7, "3,5", "y = BatchNormalization <spatial = 0>", "y"),
        (9, "3", "y, m, v, sm, sv = BatchNormalization <momentum = 0.8>", "y, m, v, sm, sv"),
    ],
)
def test_old_batch_normalization(opset, shape, node, outputs):
    inputs = ", ".join(f"float[{shape}] {name}" for name in ("scale", "bias", "mean", "spread"))
    text = f"""g (float[4,3,5] x, {inputs}) => ({outputs}) {{
        variance = Abs (spread)
        {node} (x, scale, bias, mean, variance)
    }}"""
    check(text, "x=2", "x=x,...", opset=opset)


@pytest.mark.parametrize("lengths", ['""', "lengths"])
@pytest.mark.parametrize("direction", [0, 1])
def test_a_scan_with_a_batch_dimension(lengths, direction):
    text = f"""g (int64[3] lengths, float[3,2] start, float[3,4,2] x) => (last, all) {{
        last, all = Scan <num_scan_inputs = 1, directions = [{direction}], body = b
            (float[2] sum, float[2] item) => (float[2] next, float[2] each) {{
            next = Add (sum, item)
            each = Softmax <axis = 0> (next)
        }}> ({lengths}, start, x)
    }}"""
    check(text, "x=2", "x=_,_,x", feed={"lengths": [4, 1, 2]}, opset=8)


@pytest.mark.parametrize(("data", "scale"), [("float16", "float"), ("float", "float16")])
def test_layer_normalization_of_mixed_types(data, scale):
    text = f"""g ({data}[n,8] a, {scale}[8] gain) => (y) {{
        x = Add (a, a)
        y = LayerNormalization (x, gain)
    }}"""
    sharded = check(text, "dp=2", weights="gain", sizes={"n": 3}, opset=13)
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])


@pytest.mark.parametrize(
    ("data", "norm", "scale"),
    [("float16", "float", "float"), ("float", "float", "float16"), ("float16", "float", "float16")],
)
def test_a_written_out_layer_norm_between_casts(data, norm, scale):
    codes = {"float": 1, "float16": 10}
    text = f"""g ({data}[n,8] a, {scale}[8] gain, {scale}[8] shift) => ({scale}[n,8] y)
    <float two = {{2}}, float tiny = {{1e-5}}> {{
        sum = Add (a, a)
        x = Cast <to = {codes[norm]}> (sum)
        mean = ReduceMean <axes = [-1]> (x)
        centered = Sub (x, mean)
        square = Pow (centered, two)
        variance = ReduceMean <axes = [-1]> (square)
        padded = Add (variance, tiny)
        deviation = Sqrt (padded)
        unit = Div (centered, deviation)
        narrow = Cast <to = {codes[scale]}> (unit)
        scaled = Mul (narrow, gain)
        y = Add (scaled, shift)
    }}"""
    model, feed = make_model(text, "gain shift", sizes={"n": 3}, opset=12)
    sharded = shard(model, "dp=2")
    assert_same(sharded.run_unrolled(feed), run_stock(model, feed), 1e-2)
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])
