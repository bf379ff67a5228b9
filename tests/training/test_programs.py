"""What the programs hold and send. No rank starts here."""

import math
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.format import ops
from graphshard.format.manifest import spec_from_json
from graphshard.plan.syntax import read_plan
from graphshard.training.compile import transfers
from graphshard.training.compile.task import Task
from graphshard.training.settings import Settings
from graphshard.training.sharded_engine import ShardedEngine
from tests.runtime.samples import ROOT
from tests.training.reference import assert_agrees
from tests.training.toys import Decoder, Mlp, save

MATRICES = {"table", "positions", "wq", "wk", "wv", "wo", "up", "down"}


def task_for(source, mesh="dp=1", loss="causal-lm", amp=False, zero=3, freeze=(), unfreeze=()):
    settings = Settings.checked(loss, "adamw", 1, None, amp, zero, 0)
    return Task(source, read_plan(mesh, None, None), None, settings, freeze, unfreeze)


def compiled(source, mesh, **options):
    return ShardedEngine(task_for(source, mesh, **options), None, lambda *_: None)


def collectives(*stages):
    graphs = [onnx.load_from_string(stage.model.tobytes()).graph for stage in filter(None, stages)]
    return [node for graph in graphs for node in graph.node if ops.communicates(node)]


def kinds(*stages):
    return Counter(node.op_type for node in collectives(*stages))


def share(spec):
    return math.prod(spec.local_shape(0)) / math.prod(spec.shape)


@pytest.fixture
def decoder(tmp_path):
    return Decoder(dropout=0.1).export(tmp_path / "in.onnx")


@pytest.mark.parametrize("amp", [False, True])
def test_dp_reduces_all_gradients_in_one_bucket_after_the_micro_batches(decoder, amp):
    engine = compiled(decoder, "dp=2", amp=amp)
    (only,) = collectives(engine.compiled.shipped)
    assert ops.metadata(only)[ops.CARRIES].startswith("loss")
    ((_, reduce, narrow, widen),) = engine.buckets
    assert [(n.op_type, len(n.input)) for n in collectives(reduce)] == [("AllReduce", 10)]
    assert narrow is widen is None


def test_a_tied_tables_gradient_is_made_once_and_last(decoder):
    graph = onnx.load_from_string(compiled(decoder, "dp=2").compiled.shipped.model.tobytes()).graph
    shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in graph.value_info}
    tables = [at for at, n in enumerate(graph.node) if shapes.get(n.output[0]) == [23, 24]]
    assert [graph.node[at].op_type for at in tables] == ["Gemm", "ScatterElements"]
    assert tables[1] == tables[0] + 1


def test_only_a_tables_zeros_are_filled_at_run_time(tmp_path):
    text = """g (int64[batch] ids, float gain) => (float[batch, 4] y)
    <int64[1] four = {4}, int64[1] two = {2}, uint8[1] one = {1}> {
        zeros = ConstantOfShape (four)  shift = ScatterND <reduction = "add"> (zeros, two, gain)
        none = ConstantOfShape <value = uint8[1] {0}> (four)
        count = ScatterElements <reduction = "add"> (none, two, one)  mask = Cast <to = 1> (count)
        rows = Gather (table, ids)  masked = Mul (rows, mask)  y = Mul (masked, shift)
    }"""
    source = save(tmp_path / "in.onnx", text, {"table": np.ones((9, 4), np.float32)})
    program = compiled(source, "dp=2", loss="mse").compiled.shipped
    nodes = onnx.load_from_string(program.model.tobytes()).graph.node
    made_by = {node.output[0]: node.op_type for node in nodes}
    starts = [made_by[n.input[0]] for n in nodes if n.op_type in ("ScatterND", "ScatterElements")]
    assert starts == ["ConstantOfShape", "ConstantOfShape", "Expand"]


def test_buckets_are_bounded(decoder, monkeypatch):
    monkeypatch.setattr(transfers, "BUCKET_BYTES", 5000)
    buckets = compiled(decoder, "dp=2").buckets
    assert [len(node.input) for b in buckets for node in collectives(b.reduce)] == [1, 1, 2, 2, 4]


def test_tp_gathers_nothing_and_reduces_no_gradient(decoder):
    engine = compiled(decoder, "tp=3")
    assert not engine._task.fallbacks
    assert set(kinds(engine.compiled.shipped)) == {"AllReduce"}
    # Forward and backward: the table, the attention and the feed-forward layer. The loss takes 3.
    assert kinds(engine.compiled.shipped)["AllReduce"] == 2 * 3 + 3
    assert all(bucket.reduce is None for bucket in engine.buckets)
    for name in MATRICES - {"positions"}:
        assert share(engine.compiled.weights[name][0]) <= 0.35


@pytest.mark.parametrize(
    ("zero", "in_the_program", "in_the_buckets"),
    [
        (1, {"AllReduce"}, {"ReduceScatter": 8, "AllReduce": 1, "AllGather": 8}),
        (2, {"AllReduce", "ReduceScatter"}, {"AllReduce": 1, "AllGather": 8}),
        (3, {"AllReduce", "ReduceScatter", "AllGather"}, {"AllReduce": 1}),
    ],
)
def test_each_zero_stage_splits_one_thing_more(decoder, zero, in_the_program, in_the_buckets):
    engine = compiled(decoder, "fsdp=4", zero=zero)
    (bucket,) = engine.buckets
    assert set(kinds(engine.compiled.shipped)) == in_the_program
    assert kinds(bucket.reduce, bucket.narrow, bucket.widen) == in_the_buckets
    for name in MATRICES:
        assert share(spec_from_json(bucket.update_specs[name], graphshard.Mesh("fsdp=4"))) == 0.25
        assert share(engine.compiled.weights[name][0]) == (0.25 if zero == 3 else 1)


@pytest.mark.parametrize("amp", [False, True])
def test_no_gathered_weight_waits_for_the_backward_pass(decoder, amp):
    stage = compiled(decoder, "fsdp=2", amp=amp).compiled.shipped
    nodes = list(onnx.load_from_string(stage.model.tobytes()).graph.node)
    turn = next(at for at, node in enumerate(nodes) if node.name.startswith("loss/"))
    whole = set()
    for node in nodes[:turn]:
        rearranges = (
            node.op_type in ("Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze")
            and node.input[0] in whole
        )
        if node.op_type == "AllGather" or rearranges:
            whole.update(node.output)
    assert len(whole) > len(MATRICES)
    assert not any(whole.intersection(node.input) for node in nodes[turn:])


def test_fsdp_splits_weights_for_inference_too(tmp_path):
    source = Decoder().export(tmp_path / "in.onnx")
    done = graphshard.rewrite(
        source, tmp_path / "out.onnx", mesh="fsdp=2,tp=3", shard=["up=replicate"]
    )
    specs = {weight.name: weight.spec for weight in done.manifest.weights}
    assert share(specs["wq"]) == pytest.approx(1 / 6)
    assert share(specs["up"]) == 1
    graphshard.unroll(done.path, tmp_path / "plain.onnx")
    assert_agrees(tmp_path / "plain.onnx", Decoder(), Decoder.data(3), 1e-5)


CONSTANTS = """g (float[batch, 8] x, float[batch, 1] at) => (float[batch, 1] y, float[batch, 8] other) {
    centered = Sub (x, mean)  scaled = Mul (centered, scale)  masked = Add (scaled, mask)
    angles = Mul (at, frequencies)  wave = Cos (angles)  turned = Mul (masked, wave)
    placed = MatMul (turned, sines)  lower = MatMul (placed, triangle)  gained = Mul (lower, gain)
    n = BatchNormalization (gained, ones, zeros, running_mean, running_variance)
    product = MatMul (n, w)  y = Add (product, bias)  other = Mul (x, idle)
}"""


@pytest.fixture
def constants(tmp_path):
    ramp = np.arange(8.0)
    weights = dict.fromkeys(("mean", "frequencies", "gain", "running_mean", "idle"), ramp) | {
        "scale": [0.5],
        "mask": np.where(ramp > 4, -1e9, 0),
        "sines": np.sin(np.outer(ramp, 0.1**ramp)),
        "triangle": np.tri(8),
        "ones": np.ones(8),
        "zeros": np.zeros(8),
        "running_variance": np.ones(8),
        "w": ramp[:, None],
        "bias": [0],
    }
    return save(tmp_path / "in.onnx", CONSTANTS, {n: np.float32(w) for n, w in weights.items()})


def trained(source, **options):
    return {w.name for w in task_for(source, loss="mse", **options).weights if not w.frozen}


def test_constants_are_not_parameters(constants):
    assert trained(constants) == {"gain", "ones", "zeros", "w", "bias"}
    chosen = trained(constants, freeze=["*"], unfreeze=["scale", " W ", "running*"])
    assert chosen == {"scale", "w"}


def test_what_the_exporter_says_outranks_structure(tmp_path):
    model = onnx.load(Mlp().export(tmp_path / "in.onnx"))
    signature = (
        "p_h: PARAMETER target='half'\nb_b: BUFFER target='b1'\np: PARAMETER target='fc.weight'"
    )
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value=signature
    )
    for name, source in ("w1", "fc.weight"), ("w2", "val_3"):
        info = model.graph.value_info.add(name=name)
        info.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=str([source]))
    onnx.save(model, tmp_path / "in.onnx")
    assert trained(tmp_path / "in.onnx") == {"half", "w1", "b2"}
    assert trained(tmp_path / "in.onnx", freeze=["fc"]) == {"half", "b2"}


def test_a_tie_that_an_exporter_has_cut_is_mended(tmp_path):
    module = Decoder()
    text = module.text.replace("head = Transpose (table)", "")
    weights = module.state_dict() | {"head": module.table.detach().T.contiguous()}
    task = task_for(save(tmp_path / "in.onnx", text, weights))
    assert {weight.name for weight in task.weights if not weight.frozen} & {"table", "head"} == {
        "table"
    }


def test_ranks_import_no_compiler():
    script = "import sys, graphshard.training.worker.learner; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "graphshard.runtime.execute.executor" in loaded
    assert not {"onnx_ir", "torch", "graphshard.passes", "graphshard.graph"}.intersection(loaded)
