"""The loss over a large vocabulary, whose logits are never whole."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

from graphshard import Trainer
from graphshard.format import ops
from graphshard.passes.training import projected_loss
from tests.training.peaks import growth
from tests.training.test_programs import collectives, compiled, kinds
from tests.training.test_steps import follow, slow
from tests.training.toys import Toy, save

CLASSES, WIDTH = 8195, 32
HEADS = {
    "tied": ("head = Transpose (table)  logits = MatMul (h, head)", lambda m, h: h @ m.table.T),
    "capped": (
        """p = MatMul (h, out)  q = Add (bias, p)  r = Div (q, cap)  s = Tanh (r)
        logits = Mul (s, cap)""",
        lambda m, h: torch.tanh((h @ m.out + m.bias) / 2) * 2,
    ),
    "by distance": (
        """head = Transpose (table)  p = MatMul (h, head)  squares = Mul (table, table)
        lengths = ReduceSum <keepdims = 0> (squares, one)  logits = Add (p, lengths)""",
        lambda m, h: h @ m.table.T + m.table.square().sum(1),
    ),
    "read twice": (
        """head = Transpose (out)  early = MatMul (h, head)  chances = Softmax (early)
        mixed = MatMul (chances, table)  logits = MatMul (mixed, head)""",
        lambda m, h: (h @ m.out.T).softmax(-1) @ m.table @ m.out.T,
    ),
}


class Bigrams(Toy):
    def __init__(self, head):
        own = {
            "capped": {"out": (WIDTH, CLASSES), "bias": CLASSES},
            "read twice": {"out": (CLASSES, WIDTH)},
        }.get(head, {})
        super().__init__(table=(CLASSES, WIDTH), up=(WIDTH, 48), down=(48, WIDTH), **own)
        nodes, self.head = HEADS[head]
        self.text = f"""g (int64[batch, seq] ids) => (float[batch, seq, {CLASSES}] logits)
        <float cap = {{2}}, int64[1] one = {{1}}> {{
            x = Gather (table, ids)  a = MatMul (x, up)  t = Tanh (a)  h = MatMul (t, down)  {nodes}
        }}"""

    def forward(self, ids):
        return self.head(self, torch.tanh(self.table[ids] @ self.up) @ self.down)


def text(rows, length):
    ids = np.random.default_rng(length).integers(CLASSES, size=(rows, length))
    labels = ids.copy()
    labels[0, 1:4] = -100, 0, CLASSES - 1
    return {"ids": ids, "labels": labels}


@pytest.fixture
def batches(monkeypatch):
    """On a rank, some have their logits kept and some do not. One leaves a rank with no row."""
    monkeypatch.setattr(projected_loss, "KEPT_LOGITS", 10 * CLASSES)
    return [text(3, 17), text(1, 4), text(2, 5), text(1, 30)]


@pytest.mark.parametrize(
    ("head", "plan"),
    [
        ("tied", {"mesh": "tp=2"}),
        ("capped", {"mesh": "dp=2"}),
        ("by distance", {"mesh": "dp=1"}),
        slow("read twice", {"mesh": "dp=1"}),
        slow("capped", {"mesh": "tp=2,cp=2"}),
        slow("tied", {"mesh": "fsdp=2", "recompute": True}),
        slow("tied", {"mesh": "pp=2"}),
    ],
)
def test_it_follows_torch(head, plan, batches, tmp_path):
    options = {"loss": "causal-lm", "optimizer": "sgd", "lr": 0.5, "accumulate": 2}
    follow(Bigrams(head), batches, tmp_path, plan, **options)


def test_smoothed_labels_through_a_quantized_projection(batches, tmp_path):
    random = np.random.default_rng(0)
    codes = random.integers(16, size=(CLASSES, WIDTH), dtype=np.uint8)
    scales = random.uniform(0.02, 0.1, size=(CLASSES, 2)).astype("f")
    table = random.normal(size=(CLASSES, WIDTH)).astype("f")
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(CLASSES, 2, 8)
    model = onnx.load(
        save(
            tmp_path / "in.onnx",
            f"""g (int64[batch, seq] ids) => (float[batch, seq, {CLASSES}] logits) {{
                h = Gather (table, ids)
                logits = com.microsoft.MatMulNBits <K = {WIDTH}, N = {CLASSES}, block_size = 16> (h, packed, scales)
            }}""",
            {"table": table, "packed": packed, "scales": scales.ravel()},
        )
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, tmp_path / "in.onnx")
    weight = torch.tensor((codes.astype("f") - 8) * scales.repeat(16, axis=1))
    leaf = torch.tensor(table, requires_grad=True)
    options = {"mesh": "x=2", "shard": {"logits": "_,_,x"}, "label_smoothing": 0.2, "lr": 0}
    with Trainer(tmp_path / "in.onnx", **options) as trainer:
        for batch in batches:
            logits = (leaf[batch["ids"]] @ weight.T).flatten(0, 1)
            labels = torch.tensor(batch["labels"]).flatten()
            loss = functional.cross_entropy(logits, labels, label_smoothing=0.2)
            (gradient,) = torch.autograd.grad(loss, leaf)
            step = trainer.step(batch)
            expected = loss.item(), gradient.norm().item()
            assert (step.loss, step.grad_norm) == pytest.approx(expected, rel=1e-5)


def test_a_bias_may_bar_a_whole_piece(batches, tmp_path):
    random = np.random.default_rng(0)
    table = torch.tensor(random.normal(size=(CLASSES, WIDTH)).astype("f") / 4, requires_grad=True)
    bias = np.where(np.arange(CLASSES) < 100, 0, -np.inf).astype("f")
    source = save(
        tmp_path / "in.onnx",
        f"""g (int64[batch] ids) => (float[batch, {CLASSES}] logits) {{
            h = Gather (table, ids)  logits = Gemm <transB = 1> (h, table, bias)
        }}""",
        {"table": table.detach().numpy(), "bias": bias},
    )
    ids, labels = torch.arange(20), torch.arange(20) + 1
    loss = functional.cross_entropy(table[ids] @ table.T + torch.tensor(bias), labels)
    expected = loss.item(), torch.autograd.grad(loss, table)[0].norm().item()
    with Trainer(source, mesh="dp=1") as trainer:
        step = trainer.step({"ids": ids, "labels": labels})
    assert (step.loss, step.grad_norm) == pytest.approx(expected, rel=1e-4)


def test_ranks_that_share_the_classes_exchange_only_statistics(tmp_path):
    engine = compiled(Bigrams("capped").export(tmp_path / "in.onnx"), "tp=2")
    graph = onnx.load_from_string(engine.compiled.shipped.model.tobytes()).graph
    choice, _ = (node for node in graph.node if ops.THEN_IF_POSITIVE in ops.metadata(node))
    for branch in ops.subgraphs(choice):
        sent = [node for node in branch.node if ops.communicates(node)]
        assert [node.op_type for node in sent] == ["AllReduce"] * 2
    assert engine.compiled.weights["out"].spec.local_shape(0) == (WIDTH, 4098)
    assert kinds(engine.compiled.shipped).keys() == {"AllReduce", "If"}


def test_fsdp_gathers_the_projection_once(tmp_path):
    engine = compiled(Bigrams("capped").export(tmp_path / "in.onnx"), "fsdp=2")
    assert [node.input[0] for node in collectives(engine.compiled.shipped)].count("out") == 1


@pytest.mark.full
def test_a_rank_holds_a_part_of_the_logits(tmp_path):
    batch = text(4, 4096)
    logits_of_a_rank = 4 * CLASSES * batch["ids"].size / 2
    with Trainer(Bigrams("tied").export(tmp_path / "in.onnx"), mesh="dp=2") as trainer:
        trainer.step(text(4, 4))
        assert growth(lambda: (trainer.step(batch), trainer.evaluate(batch))) < logits_of_a_rank / 2
