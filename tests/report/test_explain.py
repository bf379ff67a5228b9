import json
import time

import numpy as np
import onnx
import pytest

import graphshard
from graphshard import InputError, Mesh, ShardingSpec
from graphshard.format import ops
from graphshard.format.digest import sign
from graphshard.format.manifest import Boundary, Fallback, Manifest, Weight
from graphshard.format.sharded import ShardedModel
from graphshard.planner.ranks import RankSizes
from graphshard.report.text import full_text, summary
from graphshard.sharding.size import evaluate
from graphshard.sharding.size import parse as parse_size
from tests.format.handmade import parse, save_linear

ROWS = "min(3, 5 - 3*coordinate_tp)"
GRAPH = f"""g (float["the batch", 4] x, bool flag, float[rows, 4] w) => (float[n, 4] y)
<float[n, "{ROWS}"] a, float[n, 4] b, float[n, 4] c, float[n, found] unknown> {{
    a = Gemm <transB = 1> (x, w)
    b = MatMul(a, w)
    c = ai.graphshard.AllReduce <axes = ["tp"], reduction = "sum"> (b)
    unknown = Compress(c, flag)
    y = If (flag) <then_branch = t () => (float[n, 4] p) {{ p = Neg(c) }},
                   else_branch = e () => (float[n, 4] q) {{ q = Exp(c) }}>
}}"""
FLOPS = {"Gemm": f"8*n*{ROWS}", "Neg": "4*n", "Exp": "40*n", "Compress": "found"}


def save(path, model, manifest):
    """Without weight files, which `explain` does not read."""
    manifest.stem = path.name
    path.write_bytes(sign(model, manifest))
    return path


@pytest.fixture
def out(tmp_path):
    model, mesh = parse(GRAPH), Mesh("dp=2,tp=2")
    for node in ops.walk(model.graph.node):
        node.metadata_props.add(key=ops.FLOPS, value=FLOPS.get(node.op_type, "0"))
        node.metadata_props.add(key=ops.CARRIES, value="[bold]linear")
    model.graph.value_info[0].metadata_props.add(key=ops.LOCATION, value=ops.DEVICE)
    model.graph.value_info[1].metadata_props.add(key=ops.LOCATION, value=ops.PINNED)
    manifest = Manifest(
        mesh,
        inputs=[Boundary("x"), Boundary("flag")],
        outputs=[Boundary("y")],
        weights=[Weight("w", onnx.TensorProto.FLOAT, ShardingSpec.parse("tp,_", mesh, (5, 4)))],
        fallbacks=[Fallback("node_7", "Compress", "it has no rule")],
        symbols={"n": ("x", 0)},
        weight_bytes=80,
        flops=parse_size("80*n"),
    )
    return save(tmp_path / "out.onnx", model, manifest)


def test_json(out):
    report = json.loads(json.dumps(graphshard.explain(out, dims={"n": 10}).to_dict()))
    assert (report["mesh"], report["weight_bytes"], report["flops"]) == (
        {"dp": 2, "tp": 2},
        80,
        800,
    )
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1, 2, 3]
    assert [rank["weight_bytes"] for rank in report["ranks"]] == [48, 32] * 2
    assert [rank["flops"] for rank in report["ranks"]] == [240 + 400, 160 + 400] * 2
    # The flag, and two values of 10 × 4 floats.
    assert [rank["activation_bytes"] for rank in report["ranks"]] == [1 + 2 * 160] * 4
    (collective,) = report["collectives"]
    expected = {"op": "AllReduce", "axes": ["tp"], "value": "[bold]linear", "bytes": 160}
    assert expected.items() <= collective.items()
    assert report["fallbacks"] == [{"node": "node_7", "op": "Compress", "reason": "it has no rule"}]
    assert report["locations"]["a"] == {"memory": "device", "device_ids": [0, 1, 2, 3]}
    assert report["locations"]["b"] == {"memory": "cpu", "device_ids": [0, 0, 0, 0]}
    assert report["locations"].keys() >= {"x", "y", "p", "q"}


def test_text(out):
    report = graphshard.explain(out)
    text = " ".join(full_text(report).split())
    for part in "n=16 (n assumed", "0, 2 48 bytes (60.0%)", "[bold]linear", "node_7 it has no rule":
        assert part in text
    assert "1 AllReduce over tp" in summary(report)


def test_sizes_come_from_inputs_or_from_either_spelling_of_a_dimension(out):
    inputs = {"x": np.zeros((3, 4))}
    assert graphshard.explain(out, inputs=inputs).sizes == {"n": 3}
    assert graphshard.explain(out, inputs=inputs, dims={"the batch": 5}).sizes == {"n": 5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"batch": 1}}, "no dynamic dimension 'batch': choose from the batch"),
        ({"dims": {"n": -1}}, "from 0 up"),
        ({"inputs": {"z": np.zeros(1)}}, "no input 'z'"),
        ({"inputs": {"x": np.zeros(1)}}, "1 dimensions, not 2"),
    ],
)
def test_refuses_bad_sizes(out, options, message):
    with pytest.raises(InputError, match=message):
        graphshard.explain(out, **options)


def test_lists_the_files_that_each_rank_reads(tmp_path):
    save_linear(out := tmp_path / "out.onnx")
    for share in graphshard.explain(out).ranks:
        shards = ShardedModel.load(out).shards(share.rank)
        assert set(share.files) == {shard.file for shard in shards}


@pytest.mark.parametrize(
    "text",
    [
        "n*n*n*coordinate_a - 1",
        "max(coordinate_a, coordinate_b) + (n//coordinate_b)",
        "broadcast(min(1, coordinate_b + 1), coordinate_a)",
    ],
)
def test_sizes_on_all_ranks_at_once_are_those_on_each(text):
    mesh, size, n = Mesh("a=2,b=3"), parse_size(text), 10**9
    each = [{f"coordinate_{a}": at for a, at in mesh.coordinates(r).items()} for r in range(6)]
    assert RankSizes(mesh, {"n": n})(size).tolist() == [evaluate(size, at, n) for at in each]


def test_is_fast_on_4096_ranks(tmp_path):
    mesh, count = Mesh("tp=4096"), 1000
    spec = ShardingSpec.parse("tp", mesh, [5000])
    rows = "min(2, 5000 - min(2*coordinate_tp, 5000))"
    inputs = ", ".join(f"float[r] w{i}" for i in range(count))
    values = ", ".join(f'float["{rows}"] v{i}' for i in range(count))
    nodes = " ".join(f"v{i} = Neg(w{i})" for i in range(count))
    model = parse(f"g ({inputs}) => (float[1] y) <{values}> {{ {nodes} y = ReduceSum(v0) }}")
    weights = [Weight(f"w{i}", onnx.TensorProto.FLOAT, spec) for i in range(count)]
    path = save(tmp_path / "out.onnx", model, Manifest(mesh, weights=weights))
    start = time.process_time()
    report = graphshard.explain(path)
    assert "2500-4095" in full_text(report)
    assert time.process_time() - start < 10
    assert [share.weight_bytes for share in report.ranks[2499:2501]] == [8 * count, 0]
