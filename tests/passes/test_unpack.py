import pytest

import graphshard
from tests.harness import check, make_model, shard

SPLIT = "lengths = Constant<value_ints = [8, 4]>() q, k = Split<axis = -1>(packed, lengths)"
SLICES = """zero = Constant<value_ints = [0]>() eight = Constant<value_ints = [8]>()
    end = Constant<value_ints = [99]>() last = Constant<value_ints = [-1]>()
    q = Slice(packed, zero, eight, last) k = Slice(packed, eight, end, last)"""
HEADS = """shape = Constant<value_ints = [0, 3, 4]>() heads = Reshape(packed, shape)
    lengths = Constant<value_ints = [2, 1]>() q, k = Split<axis = 1>(heads, lengths)"""


def packed(projection, cut, outputs=""):
    return f"""g (float[n, 12] a, float[12, 12] w, float[12] b) => (float[] q, float[] k{outputs}) {{
        {projection} {cut}
    }}"""


@pytest.mark.parametrize("cut", [SPLIT, SLICES, HEADS])
@pytest.mark.parametrize(
    "projection",
    [
        "product = MatMul(a, w) packed = Add(b, product)",
        "packed = Gemm<transB = 1>(a, w, b)",
        "flipped = Transpose(w) packed = MatMul(a, flipped)",
    ],
)
def test_each_part_is_split_by_itself(projection, cut):
    sharded = check(packed(projection, cut), "x=2", "w=colwise", weights="w b", sizes={"n": 3})
    assert sharded.collectives == ["AllGather", "AllGather"]
    assert {w.name for w in sharded.model.manifest.weights} >= {"w/0:8", "w/8:12"}


@pytest.mark.parametrize(("mesh", "outputs"), [("dp=2", ""), ("tp=2", ", float[] packed")])
def test_what_need_not_or_cannot_be_unpacked(mesh, outputs):
    text = packed("packed = MatMul(a, w)", SPLIT, outputs)
    sharded = check(text, mesh, weights="w b", sizes={"n": 3})
    assert [node.op_type for node in sharded.nodes].count("MatMul") == 1


def test_annotations_keep_an_entry_for_a_packed_weight(tmp_path):
    model, _ = make_model(packed("packed = MatMul(a, w)", SPLIT), "w b", sizes={"n": 3})
    (source := tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    path = graphshard.annotate(source, tmp_path / "a.onnx", mesh="x=2", shard=["w=colwise"]).path
    assert shard(path, None).model.proto.graph == shard(model, "x=2", "w=colwise").model.proto.graph
