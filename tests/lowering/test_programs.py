"""What rank 1 runs, for each NAME.onnxtxt, against NAME.txt. `make golden` rewrites those."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.format import ops
from graphshard.lowering.logits import FIRST_POSITION
from graphshard.lowering.program import lower
from graphshard.testing import REFRESH, fill_weights
from tests.harness import make_model, run_stock, shard

GRAPHS = sorted(Path(__file__).parent.glob("*.onnxtxt"))


def sharded_from(path):
    text = path.read_text(encoding="utf-8")
    header, model = dict(re.findall(r"^# (\w+): (.*)$", text, re.M)), onnx.parser.parse_model(text)
    fill_weights(model.graph, header.get("weights", "").split())
    return shard(model, header["mesh"], *header.get("shard", "").split())


@pytest.mark.parametrize("graph", GRAPHS, ids=lambda graph: graph.stem)
def test_golden(graph):
    sharded = sharded_from(graph)
    model, before = sharded.model, sharded.model.proto.SerializeToString()
    text = str(lower(model.proto, model.manifest, 1))
    assert model.proto.SerializeToString() == before
    if os.environ.get(REFRESH) == "1":
        graph.with_suffix(".txt").write_text(text, encoding="utf-8")
    assert text == graph.with_suffix(".txt").read_text(encoding="utf-8")


def test_explain_writes_a_ranks_program(tmp_path):
    sharded = sharded_from(Path(__file__).with_name("pipeline.onnxtxt"))
    path, program = sharded.model.path, tmp_path / "rank.onnx"
    graphshard.explain(path, program=program, rank=1)
    graph = onnx.load(program, load_external_data=False).graph
    assert [node.op_type for node in graph.node] == ["Recv", "MatMul"]
    assert [tensor.name for tensor in graph.initializer] == ["second"]
    with pytest.raises(graphshard.InputError, match="from 0 to 1"):
        graphshard.explain(path, program=program, rank=2)
    with pytest.raises(graphshard.InputError, match="same file"):
        graphshard.explain(path, program=path)


@pytest.mark.parametrize(
    ("head", "is_cut"),
    [
        ("logits = MatMul (x, w)", True),
        ("p = MatMul (x, w) q = Add (p, bias) t = Tanh (q) logits = Mul (t, two)", True),
        ("r = Reshape (x, rows) p = Gemm (r, w, bias) s = Shape (x) logits = Reshape (p, s)", True),
        ("p = MatMul (x, w) logits = CumSum (p, one)", False),
        ("p = MatMul (x, w) logits = Add (p, x)", False),
        ("p = MatMul (x, w) m = ReduceMax (p) logits = Sub (p, m)", False),
    ],
)
def test_logits_are_cut_short_only_where_positions_are_independent(head, is_cut):
    text = f"""g (float[b, n, 8] x, float[8, 8] w, float[8] bias) => (float[b, n, 8] logits)
    <float two = {{2}}, int64 one = {{1}}, int64[2] rows = {{-1, 8}}> {{ {head} }}"""
    source, feed = make_model(text, "w bias", sizes={"b": 2, "n": 5})
    sharded, expected = shard(source, "p=1"), run_stock(source, feed)["logits"]
    program = lower(sharded.model.proto, sharded.model.manifest, 0)
    inputs, measures = {info.name for info in program.model.graph.input}, program.sizes.measures
    feed |= {name: measures[name](feed["x"].shape) for name in inputs & measures.keys()}
    ours = [entry for entry in program.model.opset_import if entry.domain.startswith(ops.DOMAIN)]
    for entry in ours:
        program.model.opset_import.remove(entry)
    np.testing.assert_allclose(run_stock(program.model, feed)["logits"], expected, atol=1e-5)
    assert (FIRST_POSITION in inputs) == is_cut
    if is_cut:
        last = run_stock(program.model, feed | {FIRST_POSITION: np.array([-1])})["logits"]
        np.testing.assert_allclose(last, expected[:, -1:], atol=1e-5, strict=True)
