import numpy as np
import onnx
import pytest

import graphshard
from graphshard import InputError, Mesh, ShardingSpec
from graphshard.format.sharded import ShardedModel
from graphshard.report.printed_spec import read_spec
from graphshard.sharding.size import minimum, symbol
from graphshard.testing import fill_weights
from tests.format.handmade import parse, run_stock, sign_again

MODEL = """g (int64[batch, seq] ids, bool[batch, seq] keep, float[9, 32] table, float[32, 64] up,
              float[64, 32] down) => (float[batch, seq, 32] y, bool[batch, seq] dropped) {
    narrow = Cast <to = 6> (ids)
    rows = Gather(table, narrow)
    wide = MatMul(rows, up)
    active = Relu(wide)
    back = MatMul(active, down)
    y = Add(rows, back)
    dropped = Not(keep)
}"""
FEED = {"ids": np.array([[1, 8, 0]]), "keep": np.array([[True, True, False]])}


@pytest.fixture
def pair(tmp_path):
    model = parse(MODEL)
    fill_weights(model.graph, ["table", "up", "down"])
    onnx.save(model, source := tmp_path / "in.onnx")
    shard = {"up": "_,x", "down": "x,_"}
    return source, graphshard.rewrite(source, tmp_path / "out.onnx", mesh="x=2", shard=shard).path


def damage(out, weight, rank):
    (shard,) = (each for each in ShardedModel.load(out).shards(rank) if each.weight.name == weight)
    with (out.parent / shard.file).open("r+b") as file:
        file.seek(shard.offset)
        file.write(bytes(shard.length))
    sign_again(out)


def test_passes_a_right_model_on_inputs_of_its_own(pair):
    result = graphshard.verify(*pair, dims={"seq": 5})
    assert result
    assert result.shapes == {"ids": (4, 5), "keep": (4, 5)}


@pytest.mark.parametrize(
    ("weight", "origin"),
    [("up", "'wide' (of MatMul) on rank 1"), ("down", "'back' (of MatMul) on rank")],
)
def test_names_the_first_value_that_differs(pair, weight, origin):
    damage(pair[1], weight, rank=1)
    result = graphshard.verify(*pair, FEED)
    assert not result
    assert origin in result.origin
    assert str(result).endswith("MISMATCH in y")


def test_expected_outputs_stand_in_for_the_original(pair):
    y, dropped = run_stock(pair[0], **FEED)
    result = graphshard.verify(*pair, FEED, expected={"y": y, "dropped": ~dropped})
    assert [bool(output.problem) for output in result.outputs] == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expected": {}}, "needs the --inputs"),
        ({"inputs": FEED, "expected": {"y": np.zeros(1)}}, "the model's outputs are"),
        ({"inputs": FEED, "dims": {"seq": 2}}, "leave out --dim"),
        ({"dims": {"length": 2}}, "choose from batch, seq"),
        ({"dims": {"seq": 10**12}}, "too large"),
    ],
)
def test_refuses_bad_options(pair, options, message):
    with pytest.raises(InputError, match=message):
        graphshard.verify(*pair, **options)


def test_refuses_models_that_are_no_pair(pair, tmp_path):
    onnx.save(parse(MODEL), other := tmp_path / "other.onnx")
    for source, message in (pair[1], "already sharded"), (other, "was not made from"):
        with pytest.raises(InputError, match=message):
            graphshard.verify(source, pair[1])


def test_reads_a_printed_spec_back():
    mesh, n = Mesh("a=2,b=3,c=2,d=2"), symbol("n")

    def spec(n):
        split = ShardingSpec(mesh, (minimum(n, 7) * (n // 2), 12 * n + 12)).split(0, ["b", "a"])
        return split.split(1, ["c"], outer=n + 1, units=3).as_partial(["d"])

    assert read_spec(str(spec(n)), mesh, {"n": 11}) == spec(11)
    assert read_spec(str(spec(n)), mesh, {}) is None


def test_a_shape_in_external_data_is_no_obstacle(tmp_path):
    model = parse("""g (float[n, 4] x, float[4, 512] w) => (float[n, 2, 256] y) {
        h = MatMul(x, w)
        y = Reshape(h, shape)
    }""")
    fill_weights(model.graph, ["w"])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1, 2, 256]), "shape"))
    onnx.save(model, source := tmp_path / "in.onnx", save_as_external_data=True, size_threshold=0)
    out = graphshard.rewrite(source, tmp_path / "out.onnx", mesh="x=2", shard={"w": "_,x"}).path
    damage(out, "w", 1)
    assert "'h' (of MatMul) on rank 1" in graphshard.verify(source, out).origin
