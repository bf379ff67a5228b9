import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

from graphshard import unroll
from graphshard.format import ops
from graphshard.format.specialize import specialize
from tests.harness import check, make_model, shard
from tests.rules.one_node import moved

DRAWS = {
    "RandomNormalLike": "z = RandomNormalLike <{} dtype = 1> (x)",
    "RandomUniformLike": "z = RandomUniformLike <{} dtype = 1> (x)",
    "RandomNormal": "z = RandomNormal <{} shape = [2, 400]> ()",
    "RandomUniform": "z = RandomUniform <{} shape = [2, 400]> ()",
    "Bernoulli": "z = Bernoulli <{} dtype = 1> (x)",
    "Multinomial": "i = Multinomial <{} sample_size = 400> (x) z = Cast <to = 1> (i)",
    "Dropout": "z, mask = Dropout <{}> (x, half, yes)",
}
HALVES = {"x": np.full((2, 400), 0.5)}


def drawing(op, seeded, inside=False):
    """A model whose `y[i]` is the draw that the rank holding `copies[i]` sees."""
    seed = "" if not seeded else "seed = 3" if op == "Dropout" else "seed = 3.0,"
    draw = DRAWS[op].format(seed).replace("<>", "")
    if inside:
        draw = f"""z = If (go) <then_branch = t () => (float[2,400] a) {{ {draw.replace("z", "a", 1)} }},
            else_branch = e () => (float[2,400] b) {{ b = Identity (x) }}>"""
    text = f"""g (float[2,400] x, float[2,1,1] copies, bool go) => (float[2,2,400] y)
        <float half = {{0.5}}, bool yes = {{1}}> {{ {draw} y = Mul (z, copies) }}"""
    return make_model(text, feed=HALVES | {"copies": np.ones((2, 1, 1)), "go": True})


def assert_independent(a, b):
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.2


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("op", DRAWS)
def test_replicas_agree_while_shards_and_runs_differ(op, seeded, tmp_path):
    model, feed = drawing(op, seeded)
    sharded = shard(model, "p=3,q=2", "x=p,_", "y=q,p,_", "copies=q,_,_")
    assert sharded.fallbacks == []
    assert "p" in sharded.spec("z")
    unroll(sharded.model.path, tmp_path / "plain.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "plain.onnx")
    (first,), (second,) = session.run(None, feed), session.run(None, feed)
    for y in first, second:
        np.testing.assert_array_equal(y[0], y[1])
    for a, b in itertools.combinations([*first[0], *second[0]], 2):
        assert_independent(a, b)


@pytest.mark.parametrize("split", [[], ["x=p,_"]])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("op", ["RandomUniformLike", "Dropout"])
def test_unseeded_ops_agree_also_unsplit_and_in_subgraphs(op, inside, split):
    model, feed = drawing(op, False, inside)
    y = shard(model, "p=2,q=2", "copies=q,_,_", *split).run_unrolled(feed)["y"]
    np.testing.assert_array_equal(y[0], y[1])
    assert_independent(*y[0])


@pytest.mark.parametrize("seeded", [False, True])
def test_entropy_moves_only_unseeded_ops(seeded):
    sharded = shard(drawing("RandomNormalLike", seeded)[0], "p=2", "x=p,_").model
    seeds = {
        onnx.helper.get_node_attr_value(node, "seed")
        for entropy in (1, 2)
        for node in specialize(sharded.proto.graph, sharded.manifest.mesh, 0, entropy).node
        if node.op_type == "RandomNormalLike"
    }
    assert len(seeds) == (1 if seeded else 2)


def test_a_seeded_op_that_is_not_split_draws_the_unsharded_numbers():
    text = """g (float[4,3] x, float[3] like) => (float[4,3] y)
        { z = RandomNormalLike <seed = 5.0> (like) y = Add (x, z) }"""
    check(text, "p=2", "x=p,_")


@pytest.mark.parametrize("operands", ["x", "x, half, no"])
def test_dropout_in_inference_mode_is_plain(operands):
    text = f"""g (float[2,5] x) => (float[2,5] y, bool[2,5] mask)
        <float half = {{0.5}}, bool no = {{0}}> {{ y, mask = Dropout ({operands}) }}"""
    sharded = check(text, "p=3", "x=p,_")
    assert moved(sharded) == []
    assert not any(ops.STREAM in ops.metadata(node) for node in sharded.nodes)
