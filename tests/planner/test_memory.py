"""The planner prices what ranks run, and `--memory` bounds their resident size."""

import math
import sys

import numpy as np
import onnx
import pytest

import graphshard
from graphshard import choose_plan
from graphshard.format import ops
from graphshard.format.sharded import ShardedModel
from graphshard.lowering.dataflow import declarations, declared_shape
from graphshard.lowering.program import lower
from graphshard.planner.costs import Costs
from graphshard.planner.memory import PROCESS_BYTES
from graphshard.planner.ranks import RankSizes
from graphshard.planner.stage import lower_stages
from graphshard.sharding.size import evaluate, parse
from tools.validate_memory import CASES, measure

MIB = 1 << 20
BLOCK = """g (float[n, 3, 32] x, float[32, 50] up, float[50, 32] down, float[32] scale, float[32, 70] head)
=> (float[n, 3, 70] y) {
    h = MatMul (x, up)  a = Relu (h)  b = MatMul (a, down)
    c = com.microsoft.SkipLayerNormalization (b, x, scale)  y = MatMul (c, head) }"""


def bytes_on(program, name, sizes):
    info = declarations(program.model.graph)[name]
    lengths = (evaluate(parse(str(size)), sizes, 0) for size in declared_shape(info))
    dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
    return math.prod(lengths) * dtype.itemsize


@pytest.mark.parametrize("mesh", ["dp=2,tp=3", "pp=2,tp=3"])
def test_the_figures_are_those_of_each_ranks_own_program(save, tmp_path, mesh):
    source, _ = save(BLOCK, "up down scale head", n=1)
    shard = ["up=colwise", "head=colwise"]
    path = graphshard.rewrite(source, tmp_path / "out.onnx", mesh=mesh, shard=shard).path
    model, sizes = ShardedModel.load(path), {"n": 5}
    whole, manifest = model.proto.graph, model.manifest
    stages, report = lower_stages(whole, manifest), graphshard.explain(path, dims=sizes)
    costs = Costs([whole, *(s.graph for s in stages)], manifest, RankSizes(manifest.mesh, sizes))
    for share in report.ranks:
        program = lower(model.proto, manifest, share.rank)
        graph, stage = (
            program.model.graph,
            stages[manifest.mesh.coordinates(share.rank).get("pp", 0)],
        )
        floats = [t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
        assert share.weight_bytes == sum(4 * math.prod(t.dims) for t in floats)

        infos = declarations(graph)
        own = {
            node.output[0]: bytes_on(program, node.output[0], sizes)
            for node in graph.node
            if infos[node.output[0]].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        }
        priced = {
            name: np.resize(costs.value_bytes(name), manifest.mesh.size)[share.rank]
            for name in (node.output[0] for node in stage.graph.node)
            if costs.tensor(name)[0] == onnx.TensorProto.FLOAT
        }
        assert priced == own
        collectives = [node.op_type for node in stage.graph.node if node.op_type in ops.COLLECTIVES]
        assert collectives == [call.node.op_type for call in program.calls]
        assert "AllGather" not in collectives

        # Each rank's program, counted by itself.
        alone = Costs(
            [graph],
            type(manifest)(graphshard.Mesh("x=1")),
            RankSizes(graphshard.Mesh("x=1"), sizes),
        )
        assert share.activation_bytes == pytest.approx(alone.peak_bytes(graph)[0], abs=64)


@pytest.fixture
def beyond_the_process(save):
    """In MiB."""

    def count(text, weights="", mesh="dp=1", cluster=None, **dims):
        source, _ = save(text, weights, **dict.fromkeys(dims, 1))
        choice = choose_plan(source, mesh=mesh, dims=dims, cluster=cluster)
        return (choice.peak - PROCESS_BYTES) / MIB

    return count


@pytest.mark.parametrize(
    ("body", "copies"),
    [
        ("y = Gather (w, ids)", 1),
        ("y = MatMul (x, w)", 2),  # while it is packed
        ("h = MatMul (x, w)  y = MatMul (h, w)", 1),  # it is shared, and so not packed
        ("h = Gather (w, ids)  y = Gemm <transB = 1> (h, w)", 2),
    ],
)
def test_a_weight_counts_as_often_as_it_is_held(beyond_the_process, body, copies):
    text = f"g (float[1, 1024] x, int64[1] ids, float[1024, 1024] w) => (float[1, 1024] y) {{ {body} }}"
    assert beyond_the_process(text, "w") == pytest.approx(4 * copies * 1.04, abs=0.1)


def test_only_the_cpu_widens_float16(beyond_the_process, tmp_path):
    text = "g (float16[1, 1024] x, float16[1024, 1024] w) => (float16[1, 1024] y) { y = MatMul (x, w) }"
    (gpus := tmp_path / "gpus.toml").write_text('provider = "cuda"')
    assert beyond_the_process(text, "w") > 2 + 4
    assert beyond_the_process(text, "w", cluster=gpus) == pytest.approx(2, abs=0.2)


def test_a_fused_attentions_scores_count_for_its_own_heads(beyond_the_process):
    text = """g (float[1, n, 64] q, float[64, 64] w, int32[1, n] mask) => (float[1, n, 64] y) {
        k = MatMul (q, w)  y = com.microsoft.MultiHeadAttention <num_heads = 8> (k, k, k, "", %s) }"""
    whole, half = (
        beyond_the_process(text % "mask", "w", mesh, n=2048) for mesh in ("tp=1", "tp=2")
    )
    assert whole > 8 * 16 > half > 4 * 16
    assert beyond_the_process(text % '""', "w", n=2048) < 16  # without a mask, it works in tiles


def test_a_kept_cache_counts_as_its_shard(beyond_the_process):
    text = """g (float[b, 2, n, 128] %s, float[b, 2, 1, 128] new) => (float[b, 2, total, 128] %s) {
        %s = Concat <axis = 2> (%s, new) }"""
    cache, other = (
        beyond_the_process(text % (old, new, new, old), mesh="dp=4", b=4, n=1024)
        for old, new in (("past_key", "present_key"), ("old", "all"))
    )
    assert (cache, other) == pytest.approx((1 + 1, 4 + 1 + 1), abs=0.5)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case.model.startswith("minilm") and case.length * case.rows > 16],
    ids=lambda case: f"{case.model}-{case.mesh}-{case.work}",
)
def test_a_rank_stays_within_the_least_limit_and_uses_most_of_it(case, tmp_path):
    limit, peak = measure(case, tmp_path)
    assert 0.6 * limit < peak <= limit
