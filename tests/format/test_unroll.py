import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import graphshard
from graphshard import InputError, Mesh
from graphshard.format.unroll import unroll_model
from tests.format.handmade import WEIGHTS, parse, run_stock, save_linear
from tests.harness import check

X = np.ones((3, 40), np.float32)
Y = X @ WEIGHTS["w"] + WEIGHTS["bias"]


def unrolled(text, mesh, **weights):
    """Each keyword lists a weight's shards, rank by rank."""

    def shards(rank):
        return [onnx.numpy_helper.from_array(np.asarray(w[rank]), n) for n, w in weights.items()]

    model = unroll_model(parse(text), Mesh(mesh), shards)
    onnx.checker.check_model(model, full_check=True)
    assert b"ai.graphshard" not in model.SerializeToString()
    return model


@pytest.mark.parametrize("reduction", ["sum", "max", "min", "prod"])
@pytest.mark.parametrize(
    "kind",
    "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float double".split(),  # noqa: SIM905
)
def test_reduces_every_type(kind, reduction):
    dtype = {"bfloat16": ml_dtypes.bfloat16, "float": np.float32}.get(kind, kind)
    odd = np.nan if "float" in kind or kind == "double" else 1
    parts = np.array([[0, 1, 2, 0, odd, 1, 1], [0, 3, 1, 0, 1, odd, 1], [0, 2, 5, 4, 1, 1, odd]])
    parts = parts.astype(dtype)
    text = f"""g ({kind}[7] w) => (double[7] y) {{
        r = ai.graphshard.AllReduce <axes = ["x"], reduction = "{reduction}"> (w)
        y = Cast <to = 11> (r)
    }}"""
    expected = getattr(np, reduction)(parts.astype(np.float64), axis=0).astype(dtype)
    assert_array_equal(run_stock(unrolled(text, "x=3", w=parts))[0], expected.astype(np.float64))


def test_groups_follow_the_listed_axes():
    text = """g (float[1] w) => (float[4] y) <int64[4] counts = {1, 1, 1, 1}> {
        s, t = ai.graphshard.AllReduce <axes = ["b"], reduction = "sum"> (w, w)
        u = Add(s, t)
        y = ai.graphshard.AllGather <axes = ["c", "a"], dim = 0> (u, counts)
    }"""
    w = np.arange(8, dtype=np.float32)[:, None]
    assert run_stock(unrolled(text, "a=2,b=2,c=2", w=w))[0].tolist() == [4, 20, 8, 24]


@pytest.mark.parametrize("counts", [[2, 1, 0], [0, 3, 1], [0, 0, 0]])
@pytest.mark.parametrize("width", [2, 0])
def test_counts_are_dynamic_and_may_be_zero(counts, width):
    text = """g (float[n, m] x, int64[3] counts, float[1] w) => (float[n, m] y) {
        part = Mul(x, w)
        own = ai.graphshard.ReduceScatter <axes = ["x"], dim = 0, reduction = "sum"> (part, counts)
        scaled = Mul(own, w)
        y = ai.graphshard.AllGather <axes = ["x"], dim = 0> (scaled, counts)
    }"""
    w = np.float32([[1], [2], [3]])
    x = np.arange(sum(counts) * width, dtype=np.float32).reshape(sum(counts), width)
    (y,) = run_stock(unrolled(text, "x=3", w=w), x=x, counts=np.array(counts))
    assert_array_equal(y, 6 * x * np.repeat(w, counts, axis=0), strict=True)


def test_a_wrong_count_fails():
    text = """g (float[n] x) => (float[m] y) <int64[2] counts = {2, 1}> {
        y = ai.graphshard.AllGather <axes = ["x"], dim = 0> (x, counts)
    }"""
    with pytest.raises(Fail, match="split"):
        run_stock(unrolled(text, "x=2"), x=np.zeros(2, np.float32))


def test_scatter_all_to_all_and_permute():
    text = """g (float[3, 5] x, int64[1] start, int64[1] stop, int64[2] shape) => (float[3, 5] y)
    <int64[2] starts = {0, 3}, int64[2] widths = {3, 2}, int64[2] heights = {2, 1},
     int64[2] swapped = {2, 3}> {
        rows = ai.graphshard.Scatter <axes = ["x"], dim = 0> (x, start, stop)
        columns = ai.graphshard.AllToAll <axes = ["x"], split_dim = 1, concat_dim = 0>
            (rows, starts, widths, heights)
        other = ai.graphshard.Permute <axes = ["x"], sources = [1, 0]> (columns, shape)
        y = ai.graphshard.AllGather <axes = ["x"], dim = 1> (other, swapped)
    }"""
    model = unrolled(text, "x=2", start=[[0], [2]], stop=[[2], [3]], shape=[[3, 2], [3, 3]])
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    assert_array_equal(run_stock(model, x=x)[0], np.roll(x, 2, axis=1))


@pytest.mark.parametrize(("flag", "expected"), [(True, [6, 6]), (False, [-1, -5])])
def test_if_holds_every_rank(flag, expected):
    text = """g (bool flag, float[1] w) => (float[2] y) <int64[2] counts = {1, 1}> {
        r = If (flag) <
            then_branch = a () => (float[1] s) {
                s = ai.graphshard.AllReduce <axes = ["x"], reduction = "sum"> (w)
            },
            else_branch = b () => (float[1] n) { n = Neg(w) }>
        y = ai.graphshard.AllGather <axes = ["x"], dim = 0> (r, counts)
    }"""
    model = unrolled(text, "x=2", w=np.float32([[1], [5]]))
    assert run_stock(model, flag=np.array(flag))[0].tolist() == expected


def test_loop_carries_and_scans_for_every_rank():
    text = """g (int64 n, int64[1] w, int64[1] coordinate_x) => (int64[2] y, int64[t, 2] z)
    <int64[2] counts = {1, 1}> {
        last, seen = Loop (n, "", w) <body = b (int64 i, bool go, int64[1] v)
            => (bool on, int64[1] next, int64[1] scan) {
            on = Identity(go)
            sum = ai.graphshard.AllReduce <axes = ["x"], reduction = "sum"> (v)
            next = Add(sum, coordinate_x)
            scan = Add(v, i)
        }>
        y = ai.graphshard.AllGather <axes = ["x"], dim = 0> (last, counts)
        z = ai.graphshard.AllGather <axes = ["x"], dim = 1> (seen, counts)
    }"""
    y, z = run_stock(unrolled(text, "x=2", w=[[1], [5]]), n=np.array(2))
    assert (y.tolist(), z.tolist()) == ([13, 14], [[1, 5], [7, 8]])


def test_names_never_clash_and_an_input_may_be_an_output():
    text = """g (float[1] x, float[1] w) => (float[1] x, float[1] y) {
        a = Add(x, w)
        "rank1/a" = Neg(a)
        "ranks/0" = Neg("rank1/a")
        y = ai.graphshard.AllReduce <axes = ["x"], reduction = "sum"> ("ranks/0")
    }"""
    model = unrolled(text, "x=2", w=np.float32([[1], [5]]))
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == ["x", "x", "y"]
    assert np.ravel(run_stock(model, x=np.float32([2]))).tolist() == [2, 10]


def test_a_check_that_nothing_reads_still_fails_on_any_rank():
    text = """g (int64[1] x, int64[1] coordinate_x) => (int64[1] y) <int64[2] table = {0, 0}> {
        index = Add(x, coordinate_x)
        unread = Gather(table, index)
        y = Neg(x)
    }"""
    model = unrolled(text, "x=2")
    assert run_stock(model, x=np.array([0]))[0] == 0
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        run_stock(model, x=np.array([1]))


def test_refuses_more_nodes_than_one_model_should_hold():
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    model.graph.node[0].doc_string = "x" * 100_000
    with pytest.raises(InputError, match="4,096 ranks take over 256 MiB"):
        unroll_model(model, Mesh("x=4096"), lambda rank: [])


def test_stores_each_shard_once(tmp_path):
    save_linear(tmp_path / "out.onnx")
    plain = graphshard.unroll(tmp_path / "out.onnx", tmp_path / "plain.onnx")
    assert_array_equal(run_stock(plain, x=X)[0], Y)
    stored = onnx.load(plain, load_external_data=False).graph.initializer
    floats = [tensor for tensor in stored if tensor.data_type == onnx.TensorProto.FLOAT]
    assert sum(len(t.raw_data) for t in floats) == sum(w.nbytes for w in WEIGHTS.values())


def test_large_weights_go_beside_the_model_and_replace_earlier_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("graphshard.format.unroll.MAX_INLINE_BYTES", 100)
    monkeypatch.setattr("graphshard.format.external._PIECE_BYTES", 1000)
    (folder := tmp_path / "plain").mkdir()
    for scale in 1, 2:
        save_linear(tmp_path / "out.onnx", scale)
        plain = graphshard.unroll(tmp_path / "out.onnx", folder / "plain.onnx")
        onnx.checker.check_model(plain)
        assert_array_equal(run_stock(plain, x=X)[0], scale * Y)
        assert sorted(path.suffix for path in folder.iterdir()) == [".data", ".onnx"]


def test_refuses_to_replace_the_sharded_model_or_its_weights(tmp_path):
    save_linear(tmp_path / "out.onnx")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="same file"):
            graphshard.unroll(tmp_path / "out.onnx", path)


def test_every_ranks_results_keep_their_declared_types():
    text = """g (float[n, 1, 64] q, float[n, 2, 5, 32] k) => (float[n, 1, 64] y, float[n, 2, 1, 5] scores) {
        y, "", "", scores = com.microsoft.DecoderMaskedMultiHeadAttention<num_heads = 2, output_qk = 1>(q, k, k) }"""
    check(text, "dp=2", sizes={"n": 4})


def test_a_result_that_is_declared_with_another_rank():
    text = "g (float[n, 6] x, int64[rank] shape) => (float[count] y) { y = Reshape(x, shape) }"
    check(text, "dp=2", sizes={"n": 4}, feed={"shape": [4, 2, 3]})
