"""Ring attention's backward pass: torch's numbers, and nothing gathered or kept."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch

from graphshard import Trainer
from graphshard.format import ops
from graphshard.plan.syntax import read_plan
from graphshard.training.compile.programs import compile_program
from graphshard.training.compile.task import Task
from graphshard.training.settings import Settings
from graphshard.training.sharded_engine import ShardedEngine
from tests.autodiff.gradients import check_gradients
from tests.training import test_real_models as real
from tests.training.fused_toys import llama, save_fused
from tests.training.reference import curve, train_in_torch, weights_of
from tests.training.test_fused import PADDED, assert_follows
from tests.training.test_programs import collectives
from tests.training.test_steps import awkward_text, follow, slow
from tests.training.toys import Decoder, Toy
from tools.bench import stack

RING = {"cp_attention": "ring", "strict": True}
LOWEST = torch.finfo(torch.float32).min


class Spellings(Toy):
    """Five attentions side by side, of 4 heads. Every weight reaches the loss through a ring."""

    COUNT = 5
    text = """spellings (float[batch, seq, 12] x, bool[batch, 1, seq, seq] seen)
        => (float[batch, seq, 12] y)
    <int64[4] by_head = {0, 0, -1, 3}, int64[3] joined = {0, 0, 12}, int64[2] zeros = {0, 0},
     int64[2] last = {1, 2}, float zero = {0}, float never = {-inf}, float low = {-3.4028235e38}> {
        length = Shape <start = 1, end = 2> (x)  lengths = Concat <axis = 0> (length, length)
        bias = Slice (biases, zeros, lengths, last)
        q0 = MatMul (x, wq)  q1 = Reshape (q0, by_head)  q = Transpose <perm = [0, 2, 1, 3]> (q1)
        k0 = MatMul (x, wk)  k1 = Reshape (k0, by_head)  k = Transpose <perm = [0, 2, 3, 1]> (k1)
        v0 = MatMul (x, wv)  v1 = Reshape (v0, by_head)  v = Transpose <perm = [0, 2, 1, 3]> (v1)

        a0 = MatMul (q, k)  a1 = Div (a0, cap)  a2 = Tanh (a1)  a3 = Mul (a2, cap)
        a4 = Add (bias, a3)  hidden = Where (seen, zero, never)  a5 = Add (a4, hidden)
        a6 = Softmax (a5)  nan = IsNaN (a6)  a7 = Where (nan, zero, a6)  a = MatMul (a7, v)

        one0 = MatMul (x, w1)  one1 = Reshape (one0, by_head)
        one_key = Transpose <perm = [0, 2, 3, 1]> (one1)
        one_value = Transpose <perm = [0, 2, 1, 3]> (one1)
        appeal0 = MatMul (x, wa)  appeal1 = Reshape (appeal0, by_head)
        appeal2 = Transpose <perm = [0, 2, 3, 1]> (appeal1)  appeal = ReduceMean (appeal2, last)
        b0 = MatMul (q, one_key)  b1 = Add (b0, appeal)  b2 = Where (seen, b1, low)
        b3 = Softmax (b2)  b4 = Mul (gates, b3)  b = MatMul (b4, one_value)

        two_keys = MatMul (x, w2k)  two_values = MatMul (x, w2v)
        c = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = 1>
            (q0, two_keys, two_values, seen)
        d = Attention <softcap = 1.5, scale = 0.7> (v, v, v, bias)
        e = Attention <q_num_heads = 4, kv_num_heads = 4> (x, x, v0)

        ab = Sum (a, b, d)  ab1 = Transpose <perm = [0, 2, 1, 3]> (ab)  ab2 = Reshape (ab1, joined)
        y = Sum (ab2, c, e)
    }"""

    def __init__(self):
        narrow = {"w1": (12, 3), "w2k": (12, 6), "w2v": (12, 6)}
        square = dict.fromkeys(("wq", "wk", "wv", "wa"), (12, 12))
        super().__init__(**square, **narrow, biases=(4, 9, 9), gates=(4, 1, 1), cap=(4, 1, 1))

    def export(self, path):
        model = onnx.load(super().export(path))
        model.opset_import[0].version = 23
        onnx.save(model, path)
        return path

    def forward(self, x, seen):
        def heads(x):
            return x.unflatten(2, (-1, 3)).transpose(1, 2)

        def guarded(scores, seen):
            blind = ~seen.any(-1, keepdim=True)
            return scores.where(seen | blind, -torch.inf).softmax(-1) * ~blind

        q, k, v, one, appeal = (heads(x @ w) for w in (self.wq, self.wk, self.wv, self.w1, self.wa))
        bias = self.biases[:, : x.shape[1], : x.shape[1]]
        a = guarded((q @ k.mT / self.cap).tanh() * self.cap + bias, seen) @ v
        scores = q @ one.mT + appeal.mT.mean((1, 2), keepdim=True)
        b = (scores.where(seen, LOWEST).softmax(-1) * self.gates) @ one
        keys, values = (heads(x @ w).repeat_interleave(2, 1) for w in (self.w2k, self.w2v))
        c = guarded(q @ keys.mT / 3**0.5, seen.tril()) @ values
        d = ((v @ v.mT * 0.7 / 1.5).tanh() * 1.5 + bias).softmax(-1) @ v
        e = (heads(x) @ heads(x).mT / 3**0.5).softmax(-1) @ v
        return (a + b + c + d + e).transpose(1, 2).flatten(2)

    @staticmethod
    def data(rows, length):
        """One query sees nothing, and others nothing of a whole block."""
        random = np.random.default_rng(length)
        x, labels = random.normal(size=(2, rows, length, 12)).astype("f")
        seen = random.random((rows, 1, length, length)) > 0.3
        seen[0, 0, length // 2] = seen[:, :, -1, :3] = seen[-1, :, 0, 3:] = False
        return {"x": x, "seen": seen, "labels": labels}


def programs(source, mesh, loss="causal-lm", amp=False):
    """The task, and its gradient program."""
    settings = Settings.checked(loss, "adamw", 1, None, amp, 3, 0)
    task = Task(source, read_plan(mesh, None, None), "ring", settings, (), ())
    return task, ShardedEngine(task, None, lambda *_: None).compiled.shipped


def over_cp(shipped):
    """The collectives along cp, but for those of the loss and of the table of positions."""
    return Counter(
        node.op_type
        for node in collectives(shipped)
        if b"cp" in onnx.helper.get_node_attr_value(node, "axes")
        and not ops.metadata(node)[ops.CARRIES].startswith(("loss", "own/grad"))
    )


@pytest.mark.parametrize("mesh", ["cp=3", slow("cp=4"), slow("cp=2,tp=2")])
def test_each_spelling_follows_torch(mesh, tmp_path):
    """Over 3 ranks, the lengths give even, uneven and empty shares."""
    batches = [Spellings.data(*shape) for shape in ((3, 6), (2, 7), (1, 4), (3, 1), (2, 9))]
    options = {"loss": "mse", "optimizer": "sgd", "lr": 0.1}
    expected = follow(Spellings(), batches, tmp_path, {"mesh": mesh, **RING}, **options)
    found = weights_of(tmp_path / "out.onnx")
    for name, start in Spellings().state_dict().items():
        change = (expected.state_dict()[name] - start).numpy()
        error = np.abs(found[name] - start.numpy() - change).max()
        assert error < 1e-3 * np.abs(change).max(), name


def test_each_spelling_is_a_ring_both_ways(tmp_path):
    task, shipped = programs(Spellings().export(tmp_path / "in.onnx"), "cp=3", "mse")
    assert not task.warnings
    # Keys and values go round twice, and their gradients once. The last keys have none.
    assert over_cp(shipped)["Permute"] == (6 * Spellings.COUNT - 1) * 2


@pytest.mark.parametrize(("mesh", "amp"), [("cp=4", False), ("cp=2,tp=3", True)])
def test_a_language_model_only_passes_blocks_on(mesh, amp, tmp_path):
    task, shipped = programs(Decoder(dropout=0.1).export(tmp_path / "in.onnx"), mesh, amp=amp)
    assert not task.warnings
    assert over_cp(shipped) == {"Permute": 6 * (task.plan.mesh["cp"] - 1)}
    evaluation = compile_program(task.evaluation({})).shipped
    assert over_cp(evaluation) == {"Permute": 2 * (task.plan.mesh["cp"] - 1)}


def test_a_ring_saves_no_scores_for_the_backward_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(ShardedEngine, "start", lambda self: None)
    stack.write(3, tmp_path, width=12)
    x = np.zeros((1, 4096, 12), "f")
    options = {"mesh": "cp=4", "loss": "mse", "memory": "1TB", "typical_batch": {"x0": x}}
    ring, gather = (
        Trainer(tmp_path / "model.onnx", cp_attention=method, **options).choice.candidates[0]
        for method in ("ring", "gather")
    )
    rows_of_scores = stack.HEADS * 1024 * 4096 * 4
    assert rows_of_scores / 4 < ring.activation_bytes < 1.25 * rows_of_scores
    assert gather.activation_bytes > 3 * rows_of_scores


def test_what_a_ring_cannot_serve_is_gathered_and_reported(tmp_path):
    module = Decoder()
    module.text = module.text.replace("p = Dropout (p0, ratio, training)", "p = Mul (p0, p0)")
    task, shipped = programs(module.export(tmp_path / "in.onnx"), "cp=2")
    (warning,) = task.warnings
    assert warning.endswith("uses gather, not ring: its probabilities go through Mul")
    assert over_cp(shipped).keys() == {"AllGather", "ReduceScatter"}


@pytest.mark.parametrize("mesh", [slow("cp=2,fsdp=2"), slow("cp=2,pp=2")])
def test_a_decoder_follows_torch(mesh, tmp_path):
    options = {"loss": "causal-lm", "lr": 0.01, "accumulate": 2, "clip_norm": 1.0}
    follow(Decoder(), awkward_text(), tmp_path, {"mesh": mesh, **RING}, **options)


@pytest.mark.parametrize("method", ["ring", slow("gather")])
def test_group_query_attention_splits_its_tokens(method, tmp_path):
    source = save_fused(llama(), tmp_path / "in.onnx")
    assert_follows(source, llama(), [PADDED] * 2, mesh="cp=2", cp_attention=method, strict=True)
    if method == "ring":
        assert over_cp(programs(source, "cp=2")[1]) == {"Permute": 12}


def test_without_a_ring_too_a_query_that_sees_nothing_has_no_gradient():
    body = """zero = Constant <value_float = 0.0> ()  never = Constant <value_float = -inf> ()
        mask = Where (seen, zero, never)  masked = Add (x, mask)
        p = Softmax (masked)  nan = IsNaN (p)  y = Where (nan, zero, p)"""
    seen = np.tri(3, 5, -1, dtype=bool)
    check_gradients(
        "float[n,m] x, bool[n,m] seen",
        body,
        lambda x, seen: x.where(seen, LOWEST).softmax(-1) * seen,
        feed={"seen": seen},
    )


def steps(source, batches, **options):
    with Trainer(source, **options) as trainer:
        assert not trainer.warnings
        return curve(map(vars, map(trainer.step, batches)))


def test_dropout_has_the_masks_of_one_rank(tmp_path):
    source, options = Decoder(0.3).export(tmp_path / "in.onnx"), {"loss": "causal-lm", "lr": 0.01}
    batches = awkward_text()[:3]
    found = steps(source, batches, mesh="cp=2", **RING, **options)
    np.testing.assert_allclose(found, steps(source, batches, mesh="dp=1", **options), rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        slow("llama", {"mesh": "cp=2", "recompute": True}, 1e-3),
        slow("gpt2", {"mesh": "cp=2", "amp": True}, 1e-2),
    ],
)
def test_an_export_follows_torch(name, options, tolerance, tmp_path):
    module, batches = real.build(name), [real.batch(name, seed) for seed in range(3)]
    source = real.export(module, name, tmp_path / "in.onnx")
    _, history = train_in_torch(module, batches, **real.OPTIONS[name])
    found = steps(source, batches, **options, **RING, **real.OPTIONS[name])
    np.testing.assert_allclose(found, history, rtol=tolerance)
    assert over_cp(programs(source, "cp=2")[1]) == {"Permute": 12}
