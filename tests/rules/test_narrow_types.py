"""Weights of 8-bit float and sub-byte types, which few of onnxruntime's kernels take."""

import numpy as np
import onnx
import pytest

from tests.harness import assert_same, check_on_ranks, make_model, run_stock, shard

FLOAT8 = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"]
IDS = {"ids": np.arange(-6, 6).reshape(4, 3), "more": np.array([6, 0, 3])}


def with_table(text, name, shape, opset):
    """A model whose weight `table` holds every finite value of a type, as far as there is room."""
    model, feed = make_model(
        text, "scales", {n: a for n, a in IDS.items() if n in text}, opset=opset
    )
    model.ir_version = 13
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name))
    count = 256 if "FLOAT8" in name else 4 if name.endswith("INT2") else 16
    values = np.arange(count, dtype=np.uint8).view(dtype)
    values = np.random.default_rng(0).permutation(values[np.isfinite(values.astype(np.float32))])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.resize(values, shape), "table"))
    return model, feed


def look_up(name, opset, block=16, scales="7, 3"):
    node = f"com.microsoft.GatherBlockQuantized<block_size = {block}>"
    text = f"""g (int64[4, 3] ids, int64[3] more, float[{scales}] scales) => (float[4, 3, 48] y, float[3, 48] z) {{
        y = {node}(table, ids, scales) z = {node}(table, more, scales) }}"""
    return with_table(text, name, (7, 48), opset)


def exactly(model, feed, mesh, *entries):
    sharded = shard(model, mesh, *entries)
    for name, expected in run_stock(model, feed).items():
        np.testing.assert_array_equal(sharded.run_unrolled(feed)[name], expected)
    return sharded


@pytest.mark.parametrize("opset", [17, 23])
@pytest.mark.parametrize("name", ["FLOAT4E2M1", "INT4", "UINT4", *FLOAT8])
def test_a_table_is_looked_up(name, opset):
    model, feed = look_up(name, opset)
    for spec, collective in ("p,_", "AllReduce"), ("_,p", "AllGather"):
        sharded = exactly(model, feed, "p=2", f"table={spec}")
        assert (sharded.collectives, sharded.fallbacks) == ([collective] * 2, [])
        assert ":p" in sharded.spec("table")
    exactly(model, feed, "p=4", "y=_,_,p", "z=p,_")  # the uses need it in two forms


@pytest.mark.parametrize("opset", [17, 23])
@pytest.mark.parametrize("name", ["FLOAT4E2M1", "FLOAT8E4M3FN"])
@pytest.mark.parametrize("scales", ["7, 1", "1, 1"])
def test_a_table_with_one_block_a_row_is_needed_whole(name, opset, scales):
    model, feed = look_up(name, opset, 0, scales)
    assert not exactly(model, feed, "p=2", "table=p,_").fallbacks
    sharded = exactly(model, feed, "p=2", "table=_,p")
    assert sharded.fallbacks == ["GatherBlockQuantized"] * 2
    is_moved = (name, opset) == ("FLOAT8E4M3FN", 23)
    assert any("stored as its uses need" in text for text in sharded.warnings) != is_moved


@pytest.mark.parametrize("name", ["FLOAT8E8M0", "INT4", "UINT4", "INT2", "UINT2", *FLOAT8])
def test_every_value_crosses_a_reshard(name):
    text = "g (float scales) => (float[17, 15] y) { y = Cast<to = 1>(table) }"
    model, feed = with_table(text, name, (17, 15), 25)
    assert exactly(model, feed, "p=2", "table=p,_", "y=_,p").spec("table")
    text = """g (float scales) => (float[17, 15] y, float[] z) {
        y = Cast<to = 1>(table) z = Cast<to = 1>(table) }"""
    model, feed = with_table(text, name, (17, 15), 25)
    exactly(model, feed, "p=2", "table=replicate", "y=_,p", "z=p,_")
    if name != "FLOAT8E8M0":
        text = "g (float[15] scales) => (float[17, 15] y) { y = DequantizeLinear(table, scales) }"
        exactly(*with_table(text, name, (17, 15), 25), "p=4", "table=_,p", "scales=replicate")


def test_tables_under_fsdp_and_on_ranks():
    model, feed = look_up("FLOAT4E2M1", 23)
    sharded = shard(model, "fsdp=2,tp=2")
    assert_same(sharded.run_unrolled(feed), run_stock(model, feed))
    plans = ["table=p,_"], ["table=_,p"], ["y=_,_,p", "z=p,_"]
    problems = [(*look_up(n, 23), plan) for n in ("FLOAT4E2M1", "FLOAT8E5M2") for plan in plans]
    problems.append((*look_up("FLOAT4E2M1", 23, 0, "7, 1"), ["table=_,p"]))
    check_on_ranks(problems, "p=2")
