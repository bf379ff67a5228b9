"""`tp` chooses by cost: each kind of layer is split, with the collectives that it needs."""

import re

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.format.sharded import ShardedModel
from tests.harness import Sharded, check, make_model

SIZES = [{"n": 3}, {"n": 1}]
REDUCE, GATHER = "AllReduce", "AllGather"


def graph(weights, nodes, inputs="float[n, 16] x", constants=""):
    """Text with the output `y`, and the names of its weights, which are given as `name[sizes]`."""
    declared = re.findall(r"(\w+)(\[[^]]*\])", weights)
    listed = ", ".join(f"float{shape} {name}" for name, shape in declared)
    text = f"g ({inputs}, {listed}) => (float[] y) {constants and f'<{constants}>'} {{ {nodes} }}"
    return text, [name for name, _ in declared]


def split(model, mesh="tp=2", *entries, **options):
    text, weights = model
    sharded = check(text, mesh, *entries, weights=weights, **{"sizes": SIZES} | options)
    assert sharded.fallbacks == []
    return sharded


def cut(sharded):
    """The names of the weights that are split."""
    return {weight.name for weight in sharded.model.manifest.weights if weight.spec.splits}


ADAPTED = graph(
    "up[16, 64] up_a[16, 2] up_b[2, 64] down[64, 16] down_a[64, 2] down_b[2, 16]",
    """p = MatMul(x, up) low = MatMul(x, up_a) q = MatMul(low, up_b) wide = Add(p, q) h = Relu(wide)
    r = MatMul(h, down) low2 = MatMul(h, down_a) s = MatMul(low2, down_b) y = Sum(x, r, s)""",
)
MODULATED = graph(
    "modulate[16, 48] up[16, 32] down[32, 16]",
    """m = MatMul(x, modulate) shift, scale, gate = Split <axis = 1, num_outputs = 3> (m)
    scaled = Mul(x, scale) z = Add(scaled, shift) h = MatMul(z, up) a = Relu(h)
    d = MatMul(a, down) gated = Mul(d, gate) y = Add(x, gated)""",
)
# Each layer adds to what it reads, so no dimension lies between two of them.
RESIDUAL = graph(
    "v[16, 16] w[16, 16]",
    "a = MatMul(x, v) t = Tanh(a) h = Add(x, t) b = MatMul(h, w) u = Tanh(b) y = Add(h, u)",
)


def test_a_width_outweighs_the_rank_of_its_adapter():
    sharded = split(ADAPTED)
    assert cut(sharded) == {"up", "up_b", "down", "down_a"}
    assert sharded.collectives == [REDUCE] * 2


def test_an_adapter_alone_is_not_worth_a_collective():
    model = graph(
        "up[64, 256] down[256, 64] a[64, 2] b[2, 64]",
        """h = MatMul(x, up) r = Relu(h) d = MatMul(r, down) z = Add(x, d)
        low = MatMul(z, a) e = MatMul(low, b) y = Add(z, e)""",
        "float[n, 64] x",
    )
    assert cut(split(model)) == {"up", "down"}


def test_a_norm_within_a_width_costs_only_its_statistics():
    model = graph(
        "up[16, 64] gain[64] down[64, 16]",
        "h = MatMul(x, up) g = LayerNormalization(h, gain) d = MatMul(g, down) y = Add(x, d)",
    )
    sharded = split(model)
    assert cut(sharded) == {"up", "gain", "down"}
    *statistics, result = graphshard.explain(sharded.model.path, dims={"n": 1}).collectives
    assert result.value == "d" and all(each.bytes <= 16 for each in statistics)


def test_norms_that_share_their_constants_keep_their_groups_apart():
    def norm(value):
        return f"""{value}_g = Reshape({value}, groups)
        {value}_u = InstanceNormalization({value}_g, ones, zeros)
        {value}_n = Reshape({value}_u, image)"""

    model = graph(
        "first[8, 8, 3, 3] second[8, 8, 3, 3] ones[4] zeros[4]",
        f"""{norm("x")} h = Conv <pads = [1, 1, 1, 1]> (x_n, first)
        {norm("h")} d = Conv <pads = [1, 1, 1, 1]> (h_n, second) y = Add(x, d)""",
        "float[n, 8, 5, 5] x",
        "int64[3] groups = {0, 4, 50}, int64[4] image = {0, 8, 5, 5}",
    )
    sharded = split(model)
    assert (cut(sharded), sharded.collectives) == ({"first", "second"}, [REDUCE])


@pytest.mark.parametrize(
    ("last", "product"),
    [("[40, 16]", "MatMul(both, last)"), ("[16, 40]", "Gemm <transB = 1> (both, last, bias)")],
)
def test_branches_that_are_joined_for_one_projection_share_its_sum(last, product):
    model = graph(
        f"v[16, 8] w[16, 32] last{last} bias[16]",
        f"""p = MatMul(x, v) q = MatMul(x, w) r = Relu(q) both = Concat <axis = 1> (p, r)
        d = {product} y = Add(x, d)""",
    )
    sharded = split(model)
    assert (sharded.collectives, sharded.flop_share({"x": np.ones((3, 16))})) == ([REDUCE], 0.5)


def test_a_layer_whose_result_is_chunked_is_gathered():
    sharded = split(MODULATED)
    assert cut(sharded) == {"modulate", "up", "down"}
    assert sharded.collectives == [GATHER, REDUCE]


@pytest.mark.parametrize("mesh", ["tp=2", "tp=3", "dp=2,tp=2"])
def test_layers_with_no_dimension_of_their_own_are_split_alone(mesh):
    sharded = split(RESIDUAL, mesh)
    assert cut(sharded) == {"v", "w"}
    assert sharded.collectives == [GATHER] * (2 + ("dp" in mesh))


def test_entries_that_go_another_way_leave_no_layer_split_alone():
    sharded = split(RESIDUAL, "tp=2", "v=replicate", "w=replicate")
    assert (cut(sharded), sharded.collectives) == (set(), [])


def test_an_annotated_model_keeps_its_lone_layers(tmp_path):
    model, _ = make_model(*RESIDUAL, sizes=SIZES[0])
    onnx.save(model, tmp_path / "in.onnx")
    graphshard.annotate(tmp_path / "in.onnx", tmp_path / "planned.onnx", mesh="tp=2")
    result = graphshard.rewrite(tmp_path / "planned.onnx", tmp_path / "out.onnx")
    sharded = Sharded(ShardedModel.load(result.path), result.warnings)
    assert (cut(sharded), sharded.collectives) == ({"v", "w"}, [GATHER] * 2)


def test_the_matrices_that_tokens_pick_never_travel():
    model = graph(
        "ups[4, 16, 32] downs[4, 32, 16]",
        """up = Gather(ups, choice) down = Gather(downs, choice)
        h = MatMul(x, up) a = Relu(h) d = MatMul(a, down) y = Add(x, d)""",
        "float[n, 1, 16] x, int64[n] choice",
    )
    sharded = split(model, feed={"choice": [3, 0, 3]}, sizes={"n": 3})
    assert (sharded.spec("ups"), sharded.spec("downs")) == ("[4, 16, 32:tp]", "[4, 32:tp, 16]")
    assert sharded.collectives == [REDUCE]


@pytest.mark.parametrize(("experts", "spec"), [(4, "[4:tp, 16, 32]"), (1, "[1, 16, 32:tp]")])
def test_experts_that_all_run_are_weighed_against_their_width(experts, spec):
    """Split by width, every expert's result would be summed over the ranks."""
    model = graph(
        f"router[16, {experts}] ups[{experts}, 16, 32] downs[{experts}, 32, 16]",
        """h = MatMul(x, ups) a = Relu(h) each = MatMul(a, downs)
        scores = MatMul(x, router) gates = Sigmoid(scores) flipped = Transpose(gates)
        spread = Unsqueeze(flipped, last) weighed = Mul(each, spread)
        d = ReduceSum <keepdims = 0> (weighed, first) y = Add(x, d)""",
        constants="int64[1] first = {0}, int64[1] last = {2}",
    )
    sharded = split(model)
    assert (sharded.spec("ups"), sharded.collectives) == (spec, [REDUCE])


def test_a_weight_is_not_split_along_its_own_norm():
    model = graph(
        "up[16, 64] down[64, 16]",
        """norms = ReduceL2(down, first) unit = Div(down, norms)
        h = MatMul(x, up) a = Relu(h) d = MatMul(a, unit) y = Add(x, d)""",
        constants="int64[1] first = {0}",
    )
    assert split(model).weight_share() < 0.55


def test_a_large_weight_that_is_only_added_is_split_too():
    model = graph(
        "places[512, 16] up[16, 32] down[32, 16]",
        """rows = Shape <end = 1> (x) own = Slice(places, zero, rows, zero) z = Add(x, own)
        h = MatMul(z, up) a = Relu(h) d = MatMul(a, down) y = Add(z, d)""",
        constants="int64[1] zero = {0}",
    )
    sharded = split(model)
    assert cut(sharded) == {"places", "up", "down"}
    moved = graphshard.explain(sharded.model.path).collectives
    assert [each.value for each in moved] == ["z", "d"]


LAYER = "a = MatMul(h, up) r = Relu(a) d = MatMul(r, down) next = Add(h, d)"
STACKS = [
    f"""y = Scan <num_scan_inputs = 2, body = b (float[n, 16] h, float[16, 32] up, float[32, 16] down)
        => (float[n, 16] next) {{ {LAYER} }}> (x, ups, downs)""",
    f"""y = Loop <body = b (int64 i, bool go, float[n, 16] h) => (bool more, float[n, 16] next) {{
        more = Identity(go) up = Gather(ups, i) down = Gather(downs, i) {LAYER} }}> (four, "", x)""",
    f"""y, u, v = Loop <body = b (int64 i, bool go, float[n, 16] h, float[4, 16, 32] us,
        float[4, 32, 16] ds) => (bool more, float[n, 16] next, float[] us2, float[] ds2) {{
        more = Identity(go) us2 = Identity(us) ds2 = Identity(ds) up = Gather(us, i)
        down = Gather(ds, i) {LAYER} }}> (four, "", x, ups, downs)""",
]


@pytest.mark.parametrize("nodes", STACKS, ids=["Scan", "Loop", "carried"])
def test_stacked_layers_are_split_by_their_width(nodes):
    sharded = split(graph("ups[4, 16, 32] downs[4, 32, 16]", nodes, constants="int64 four = {4}"))
    assert (sharded.spec("ups"), sharded.spec("downs")) == ("[4, 16, 32:tp]", "[4, 32:tp, 16]")
    assert sharded.collectives == [REDUCE]


@pytest.mark.parametrize("mesh", ["tp=2", "pp=2"])
def test_many_small_tables_are_shared_out(mesh):
    tables = range(60)
    model = graph(
        " ".join(f"t{at}[200, 4]" for at in tables) + " v[240, 8] w[8, 1]",
        " ".join(f"e{at} = Gather(t{at}, ids)" for at in tables)
        + f""" all = Concat <axis = 1> ({", ".join(f"e{at}" for at in tables)})
        h = MatMul(all, v) a = Relu(h) y = MatMul(a, w)""",
        "int64[n] ids",
    )
    assert split(model, mesh, feed={"ids": [0, 199, 7]}, sizes={"n": 3}).weight_share() < 0.62
