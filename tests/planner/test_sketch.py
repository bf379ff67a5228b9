"""A sketch stands for the sharded model, so it must price as that does."""

import pytest

import graphshard
from graphshard import Mesh, choose_plan
from graphshard.planner import search
from graphshard.planner.memory import PROCESS_BYTES

DIMS = {"batch": 3, "seq": 50}


@pytest.mark.parametrize("mesh", ["dp=2,tp=3", "cp=3,tp=2", "tp=6"])
def test_uneven_shards_and_too_few_heads(decoder, monkeypatch, mesh):
    source = decoder(1, 512, 8, 4, 1000, 5000, weights=False)
    monkeypatch.setattr(search, "_MOST_SPARE", 0)
    others = choose_plan(source, ranks=6, dims=DIMS, memory="1GB").candidates
    (compiled,) = choose_plan(source, mesh=mesh, dims=DIMS).candidates
    (sketched,) = (each for each in others if each.mesh == Mesh(mesh))
    assert (compiled.compiled, sketched.compiled) == (True, False)
    assert sketched.weight_bytes == pytest.approx(compiled.weight_bytes, rel=1e-3)
    assert sketched.activation_bytes == pytest.approx(compiled.activation_bytes, rel=0.1)
    beyond = sketched.memory - PROCESS_BYTES, compiled.memory - PROCESS_BYTES
    assert beyond[0] == pytest.approx(beyond[1], rel=0.15)
    assert sketched.seconds == pytest.approx(compiled.seconds, rel=0.05)


def test_an_output_counts_as_its_shard(save, tmp_path):
    source, _ = save("g (float[n, 256] x) => (float[n, 256] y) { y = Relu (x) }", n=1)
    out = graphshard.rewrite(source, tmp_path / "out.onnx", mesh="dp=4").path
    assert graphshard.explain(out, dims={"n": 4096}).ranks[0].activation_bytes < 5.1 * 2**20
    grows = "g (float[n, 1] x, float[1, 256] w) => (float[n, 256] y) { y = MatMul (x, w) }"
    source, limit = save(grows, "w", n=1)[0], PROCESS_BYTES + 2 * 10**6
    choice = choose_plan(source, mesh="dp=4", memory=limit, dims={"n": 4096})
    assert "whole outputs, of 4.2MB, which do not fit" in choice.warnings[0]


@pytest.mark.full
def test_a_70b_model_with_no_weights_on_1024_ranks(decoder):
    source = decoder(weights=False)
    choice = choose_plan(source, ranks=1024, memory="40GB", dims={"batch": 256, "seq": 2048})
    best = choice.candidates[0]
    assert (best.mesh.size, best.compiled) == (1024, True)
    shares = best.mesh.group_size(best.mesh.keys() & {"tp", "pp", "row", "col"})
    assert 141e9 / shares < best.weight_bytes < best.memory <= 40e9
    assert len(choice.candidates) > 250


def test_a_weight_that_every_layer_reads_counts_once_a_stage(save, monkeypatch):
    monkeypatch.setattr(search, "_MOST_SPARE", 0)
    layers = " ".join(
        f"h{n} = MatMul (x{n}, w{n}) x{n + 1} = MatMul (h{n}, shared)" for n in range(4)
    )
    names = ["shared", *(f"w{n}" for n in range(4))]
    weights = ", ".join(f"float[64, 64] {name}" for name in names)
    source, _ = save(f"g (float[1, 64] x0, {weights}) => (float[1, 64] x4) {{ {layers} }}", names)
    (staged,) = (each for each in choose_plan(source, ranks=2).candidates if "pp" in each.mesh)
    assert (staged.compiled, staged.weight_bytes) == (False, 3 * 64 * 64 * 4)
