"""Pipelined training against single-process torch."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import safetensors.numpy

import graphshard
from graphshard import InputError, Trainer
from graphshard.format import ops
from graphshard.format.stages import stages_of
from graphshard.training.worker.accumulation import Accumulation
from graphshard.training.worker.kernels import HostKernels
from graphshard.training.worker.tensors import Tensors
from tests.pipeline.samples import plan_file
from tests.training import test_real_models as real
from tests.training.reference import assert_agrees, curve, summed_loss, train_in_torch, weights_of
from tests.training.test_programs import compiled
from tests.training.test_steps import awkward_text, follow, skip_an_overflow, slow
from tests.training.toys import Convolutional, Decoder

OPTIONS = {"loss": "causal-lm", "lr": 0.01, "accumulate": 4, "clip_norm": 1.0}


@pytest.mark.parametrize(
    "plan",
    [
        {"mesh": "pp=2"},
        slow({"mesh": "pp=4"}),
        slow({"mesh": "cp=2,pp=2"}),
        slow({"mesh": "fsdp=2,pp=2", "zero": 1}),
        slow({"mesh": "pp=2,fsdp=2,tp=2"}),
        slow({"mesh": "pp=3", "transport": "torch"}),
    ],
    ids=lambda plan: " ".join(map(str, plan.values())),
)
def test_a_tied_decoder_follows_torch(plan, tmp_path):
    follow(Decoder(), awkward_text(), tmp_path, plan | {"timeout": 120}, **OPTIONS)


@pytest.mark.full
@pytest.mark.parametrize(
    "table", [{"k0": 1, "s0": 2}, {"q0": "all", "s0": 1, "u": 2}, {"wk": "all", "logits": 2}]
)
def test_any_table_follows_torch(table, tmp_path):
    plan = {"mesh": "pp=3", "plan": plan_file(tmp_path, table), "timeout": 120}
    follow(Decoder(), awkward_text(), tmp_path, plan, **OPTIONS)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "mesh"),
    [("gpt2", "dp=2,pp=2"), ("llama", "pp=2"), ("bert", "pp=2"), ("resnet", "pp=2")],
)
def test_real_models_follow_torch(name, mesh, tmp_path):
    module, batches = real.build(name), [real.batch(name, seed) for seed in range(8)]
    source = real.export(module, name, tmp_path / "in.onnx")
    expected, history = train_in_torch(module, batches, **real.OPTIONS[name])
    with Trainer(source, mesh=mesh, timeout=120, **real.OPTIONS[name]) as trainer:
        found = curve(map(vars, map(trainer.step, batches)))
        held_out = trainer.evaluate(batches[0])
        trainer.save(tmp_path / "out.onnx")
    np.testing.assert_allclose(found, history, rtol=1e-3)
    total, count = summed_loss(expected, batches[0], real.OPTIONS[name].get("loss"))
    assert held_out == pytest.approx(total.item() / count, rel=1e-3)
    assert_agrees(tmp_path / "out.onnx", expected, batches[0])


@pytest.mark.full
def test_running_statistics_see_the_micro_batches_in_order(tmp_path):
    batches = [Convolutional.data(7, seed) for seed in range(3)]
    plan = {"mesh": "pp=2,dp=2", "plan": plan_file(tmp_path, {"r": 1})}
    expected = follow(Convolutional(), batches, tmp_path, plan, lr=0.01, accumulate=3)
    found = weights_of(tmp_path / "out.onnx")
    for name, tensor in expected.state_dict().items():
        np.testing.assert_allclose(found[name], tensor, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("mesh", "amp"), [("pp=2", False), ("pp=2,fsdp=2,tp=2", True)])
def test_only_activations_and_their_gradients_travel(mesh, amp, tmp_path):
    source = Decoder(dropout=0.1).export(tmp_path / "in.onnx")
    graphshard.annotate(
        source, tmp_path / "planned.onnx", mesh=mesh, plan=plan_file(tmp_path, {"u0": 1})
    )
    program = compiled(tmp_path / "planned.onnx", None, amp=amp).compiled
    graph = onnx.load_from_string(program.shipped.model.tobytes()).graph
    shapes = {value.name: value.type.tensor_type.shape for value in graph.value_info}
    sends = [node for node in graph.node if node.op_type == "Send"]
    assert [(stages_of(n), ops.BACKWARD in ops.metadata(n)) for n in sends] == [
        ((0,), False),
        ((1,), True),
    ]
    assert all("batch" in shapes[node.input[0]].dim[0].dim_param for node in sends)
    assert [program.holders[name] for name in ("wq", "down", "table")] == [(0,), (1,), ()]


@pytest.mark.parametrize(
    ("stage", "parts", "expected"),
    [
        (0, 5, "F0 F1 F2 B0 F3 B1 F4 B2 B3 B4"),
        (1, 5, "F0 F1 B0 F2 B1 F3 B2 F4 B3 B4"),
        (2, 3, "F0 B0 F1 B1 F2 B2"),
        (0, 2, "F0 F1 B0 B1"),
    ],
)
def test_a_stage_takes_turns_after_a_forward_pass_for_each_later_stage(stage, parts, expected):
    order = []

    def begin(held, number, **extra):
        order.append(f"F{number}")
        return SimpleNamespace(finish=lambda: order.append(f"B{number}"), values={"g": number})

    runner = Mock(gives={"g": "w"}, begin=begin, loss=lambda run: [])
    tensors = Tensors(SimpleNamespace(mesh=graphshard.Mesh("dp=2,pp=3"), stage=stage))
    sums = Accumulation(runner, HostKernels(), ())
    sums.run(tensors, [(number, None, None, None) for number in range(parts)])
    assert " ".join(order) == expected
    assert sums.gradients == {"w": sum(range(parts))}


def test_an_overflow_on_the_first_stage_makes_all_stages_skip_the_step(tmp_path):
    """The last stage's loss and gradients stay finite, since Tanh hides the overflow."""
    plan = {"mesh": "pp=2", "plan": plan_file(tmp_path, {"o": 1}), "timeout": 120}
    skip_an_overflow(plan, tmp_path)


@pytest.mark.full
def test_everything_at_once(tmp_path):
    batches = [Decoder.data(16, seed) for seed in range(3)]
    source = Decoder().export(tmp_path / "in.onnx")
    mesh = "dp=2,pp=2,fsdp=2,tp=2"
    with Trainer(source, mesh=mesh, amp=True, timeout=120, **OPTIONS) as trainer:
        trainer._engine._scaler.scale = 1024.0
        steps = [vars(trainer.step(batch)) for batch in batches]
    _, history = train_in_torch(Decoder(), batches, **OPTIONS)
    np.testing.assert_allclose(curve(steps), history, rtol=2e-2)


@pytest.mark.full
def test_a_checkpoint_resumes_on_other_meshes_with_the_same_dropout(tmp_path):
    batches = [Decoder.data(4, seed) for seed in range(8)]
    source, folder = Decoder(dropout=0.2).export(tmp_path / "in.onnx"), tmp_path / "run"
    with Trainer(source, mesh="dp=1", **OPTIONS) as trainer:
        expected = curve(map(vars, map(trainer.step, batches)))
    found = []
    for at, mesh in enumerate(["tp=2,pp=2", "tp=2,pp=2", "pp=3", "fsdp=2"]):
        with Trainer(source, mesh=mesh, resume=folder if at else None, **OPTIONS) as trainer:
            found += map(vars, map(trainer.step, batches[2 * at : 2 * at + 2]))
            trainer.checkpoint(folder)
    np.testing.assert_allclose(curve(found), expected, rtol=1e-4)
    files = (folder / "step-00000006").glob("*.safetensors")
    keys = [key for file in files for key in safetensors.numpy.load_file(file)]
    assert len(keys) == len(set(keys))


def test_what_a_pipeline_cannot_do_well_is_said(tmp_path):
    source = Convolutional().export(tmp_path / "in.onnx")
    uneven, idle = compiled(source, "pp=2", loss="cross-entropy").warnings
    assert "leaves 100% of the flops on one rank" in uneven
    assert "--accumulate 2 or more" in idle
    with pytest.raises(InputError, match="'mean' would be on several pipeline stages"):
        Trainer(source, mesh="pp=2", plan=plan_file(tmp_path, {"mean": "all"}))
