"""Pooling, new classifiers and the contrastive loss, against torch."""

import re
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from torch.nn import functional

import graphshard
from graphshard import InputError, Trainer
from graphshard.passes.results import Layouts
from graphshard.plan.syntax import read_plan
from graphshard.training import preparation
from graphshard.training.compile.task import Task
from graphshard.training.data import local
from graphshard.training.data.batches import Batches
from graphshard.training.settings import Settings
from graphshard.training.sharded_engine import ShardedEngine
from tests.training.reference import weights_of
from tests.training.test_programs import collectives
from tests.training.toys import Mlp, Toy, save

WIDTH, TOKENS = 16, 7
SGD = {"optimizer": "sgd", "lr": 0.1}
NEW = "classifier.weight", "classifier.bias"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


class Encoder(Toy):
    """Its padding is not zero, and the file does not declare its width."""

    text = """encoder (int64[batch, seq] input_ids, int64[batch, seq] attention_mask)
        => (float[batch, seq, width] last_hidden_state) {
        x = Gather (table, input_ids)  a = MatMul (x, up)  h = Tanh (a)  o = MatMul (h, down)
        last_hidden_state = Add (x, o)
    }"""

    def __init__(self):
        super().__init__(table=(23, WIDTH), up=(WIDTH, 40), down=(40, WIDTH))

    def forward(self, batch, pooling=None):
        x = self.table[batch["input_ids"]]
        hidden = x + torch.tanh(x @ self.up) @ self.down
        if pooling == "mean":
            mask = torch.tensor(batch["attention_mask"])[..., None]
            return (hidden * mask).sum(-2) / mask.sum(-2)
        return hidden[..., 0, :] if pooling else hidden


def texts(*shape, seed=0):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, TOKENS + 1, size=(*shape, 1))
    return {
        "input_ids": random.integers(23, size=(*shape, TOKENS)),
        "attention_mask": (np.arange(TOKENS) < lengths).astype(np.int64),
    }


def outputs_of(path, batch):
    onnx.checker.check_model(path, full_check=True)
    session = ort.InferenceSession(path)
    found = session.run(None, {each.name: batch[each.name] for each in session.get_inputs()})
    return {each.name: array for each, array in zip(session.get_outputs(), found, strict=True)}


def task_for(source, mesh="dp=1", freeze=(), **settings):
    return Task(source, read_plan(mesh, None, None), None, Settings.checked(**settings), freeze, ())


def head_of(task):
    return [task.model.graph.initializers[name].const_value.numpy() for name in NEW]


def descend(weights, loss):
    gradients = torch.autograd.grad(loss, weights)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.data -= SGD["lr"] * gradient
    return loss.item(), torch.cat([each.flatten() for each in gradients]).norm().item()


@pytest.fixture
def source(tmp_path):
    return Encoder().export(tmp_path / "in.onnx")


def span_loss(y, labels):
    return sum(functional.cross_entropy(y[..., at], labels[:, at]) for at in (0, 1)) / 2


RANDOM = np.random.default_rng(1)
CASES = {
    "rows": ({"pooling": "mean", "head": 3}, RANDOM.integers(3, size=5), functional.cross_entropy),
    "several": (
        {"pooling": "first", "head": 3, "loss": "bce", "accumulate": 2},
        RANDOM.integers(2, size=(5, 3)).astype("f"),
        functional.binary_cross_entropy_with_logits,
    ),
    "regression": (
        {"pooling": "mean", "head": 1},
        RANDOM.normal(size=5).astype("f"),
        lambda y, labels: functional.mse_loss(y[:, 0], labels),
    ),
    "tokens": (
        {"head": 4},
        RANDOM.choice([-100, 0, 1, 2, 3], size=(5, TOKENS)),
        lambda y, labels: functional.cross_entropy(y.mT, labels),
    ),
    "span": ({"head": 2, "loss": "span"}, RANDOM.integers(TOKENS, size=(5, 2)), span_loss),
}


@pytest.mark.parametrize(
    ("case", "mesh", "opset"),
    [
        ("rows", "dp=2", 11),
        ("several", "dp=1", 18),
        ("span", "dp=1", 11),
        slow("regression", "fsdp=2", 18),
        slow("tokens", "tp=2", 13),
        slow("rows", "pp=2", 18),
    ],
)
def test_a_head_trains_as_in_torch(source, case, mesh, opset):
    (options, labels, loss), module = CASES[case], Encoder()
    model = onnx.load(source)
    model.opset_import[0].version = opset
    onnx.save(model, source)
    batch = texts(5) | {"labels": labels}
    if case == "span":
        batch |= {"start_positions": labels[:, 0], "end_positions": labels[:, 1]}
    head = [torch.tensor(a, requires_grad=True) for a in head_of(task_for(source, **options))]

    def logits():
        return module(batch, options.get("pooling")) @ head[0] + head[1]

    with Trainer(source, mesh=mesh, **options, **SGD) as trainer:
        for _ in range(2):
            expected = descend([*module.parameters(), *head], loss(logits(), torch.tensor(labels)))
            step = trainer.step(batch)
            assert (step.loss, step.grad_norm) == pytest.approx(expected, rel=1e-4)
        assert trainer.fallbacks == []
        trainer.save(trained := source.with_name("out.onnx"))
    *new, hidden = (found := outputs_of(trained, batch)).values()
    names = ["start_logits", "end_logits"] if case == "span" else ["logits"]
    assert list(found) == [*names, "last_hidden_state"]
    joined = np.stack(new, -1) if case == "span" else new[0]
    np.testing.assert_allclose(joined, logits().detach(), atol=1e-5)
    np.testing.assert_allclose(hidden, module(batch).detach(), atol=1e-5)

    # A later run keeps the head and its loss, with the flags or without them.
    for again in {}, options, {"head": options["head"]}:
        task = task_for(trained, **again)
        assert task.loss == task_for(source, **options).loss
        assert [value.name for value in task.model.graph.outputs] == list(found)
        np.testing.assert_allclose(head_of(task)[0], head[0].detach(), atol=1e-5)
        assert [weight.name for weight in task.weights if weight.frozen] == []
    adapted = {weight.name for weight in task_for(trained, lora=2).weights if not weight.frozen}
    assert {name for name in adapted if "classifier" in name} == set(NEW) < adapted
    other = task_for(trained, pooling="mean", head=6)
    assert [array.shape for array in head_of(other)] == [(WIDTH, 6), (6,)]
    assert [value.name for value in other.model.graph.outputs] == ["logits", "last_hidden_state"]
    assert "is replaced" in other.warnings[-1]


def test_a_head_starts_from_the_seed_and_outlasts_freezing_all(source):
    options = {"pooling": "mean", "head": 50}
    weight, bias = head_of(task := task_for(source, freeze=["*"], **options))
    assert [each.name for each in task.weights if not each.frozen] == list(NEW)
    assert (weight.std(), bias.any()) == (pytest.approx(0.02, rel=0.1), False)
    np.testing.assert_array_equal(head_of(task_for(source, "tp=2", **options))[0], weight)
    assert not np.array_equal(head_of(reseeded := task_for(source, seed=1, **options))[0], weight)
    assert reseeded.identity == task.identity


@pytest.mark.parametrize(
    ("freeze", "trained"),
    [(["classifier"], []), (["*.bias"], [NEW[0]]), (["*", "classifier.weight"], [NEW[1]])],
)
def test_a_head_can_be_frozen(source, freeze, trained):
    task, reseeded = (task_for(source, freeze=freeze, head=3, seed=seed) for seed in (0, 1))
    assert [w.name for w in task.weights if w.name in NEW and not w.frozen] == trained
    # No checkpoint holds a frozen weight, so a run must not resume with other draws for it.
    assert (task.identity == reseeded.identity) == (NEW[0] in trained)


@pytest.mark.parametrize(
    ("first", "loss"), [({"head": 1}, "bce"), ({"pooling": "mean", "loss": "mse"}, "contrastive")]
)
def test_a_head_remembers_its_latest_loss(source, first, loss):
    for settings in first, {"loss": loss}:
        onnx.save(ir.to_proto(task_for(source, **settings).model), source)
    assert task_for(source).loss == loss


def test_a_resumed_run_has_its_head(source, folder):
    data = texts(8) | {"labels": np.arange(8) % 3}
    run = {"data": data, "mesh": "dp=1", "batch_size": 4, "pooling": "mean", "head": 3}
    graphshard.train(source, "whole.onnx", steps=3, **run)
    graphshard.train(source, "part.onnx", steps=1, checkpoint="run", **run)
    resumed = {"data": data, "mesh": "dp=1", "checkpoint": "run", "resume": True, "steps": 3}
    with pytest.raises(InputError, match="needs --pooling mean"):
        graphshard.train(source, "rest.onnx", pooling="first", **resumed)
    graphshard.train(source, "rest.onnx", **resumed)
    np.testing.assert_equal(weights_of("rest.onnx"), weights_of("whole.onnx"))


def ranking_loss(module, batch, pooling="mean", scale=20):
    """sentence-transformers' MultipleNegativesRankingLoss."""
    anchors, *candidates = functional.normalize(module(batch, pooling), dim=-1).unbind(1)
    scores = anchors @ torch.cat(candidates).T * scale
    return functional.cross_entropy(scores, torch.arange(len(anchors)))


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("dp=3", {}),
        slow("tp=2", {"pooling": "first", "similarity_scale": 5}),
        slow("fsdp=2", {"pooling": "mean"}),
    ],
)
def test_the_contrastive_loss_is_that_of_the_joined_batch(source, mesh, options):
    module, chosen = (
        Encoder(),
        (options.get("pooling", "mean"), options.get("similarity_scale", 20)),
    )
    # A row's texts lie on two ranks, and in the last batch a rank has none.
    batches = [texts(5, 2), texts(4, 3, seed=1), texts(1, 3, seed=2), texts(1, 2, seed=3)]
    with Trainer(source, mesh=mesh, loss="contrastive", **options, **SGD) as trainer:
        means = [ranking_loss(module, batch, *chosen).item() for batch in batches[:2]]
        assert trainer.evaluate(batches[:2]) == pytest.approx(np.average(means, 0, [5, 4]), 1e-5)
        for batch in batches:
            expected = descend(list(module.parameters()), ranking_loss(module, batch, *chosen))
            step = trainer.step(batch)
            assert (step.loss, step.grad_norm) == pytest.approx(expected, rel=2e-4, abs=1e-6)
        assert trainer.fallbacks == []
        trainer.save(trained := source.with_name("out.onnx"))
    found = outputs_of(trained, batch := texts(3))
    assert list(found) == ["sentence_embedding", "last_hidden_state"]
    expected = module(batch, chosen[0]).detach()
    np.testing.assert_allclose(found["sentence_embedding"], expected, atol=1e-4)
    assert task_for(trained).loss == "contrastive"
    classifier = task_for(trained, head=3)
    assert classifier.head.pooling == chosen[0]


@pytest.mark.parametrize("side", ["right", "left"])
def test_ranks_pairs_are_padded_as_one_collator_would(source, side, monkeypatch):
    def collate(*rows):
        lengths = np.array(rows)[..., None]
        places = np.arange(lengths.max())[:: 1 if side == "right" else -1]
        mask = places < lengths
        return {"input_ids": np.where(mask, places + 2, 1), "attention_mask": mask.astype(int)}

    everyone = [collate((2, 2)), {}, collate((5, 1), (3, 4)), collate((3, 3))]
    monkeypatch.setattr(local, "share_arrays", lambda *_: everyone)
    batches = Batches(task := task_for(source, loss="contrastive"))
    joiner = local.LocalBatches(0, task, batches, [], SimpleNamespace(transport=None))
    expected = batches.parts(collate((2, 2), (5, 1), (3, 4), (3, 3)))
    np.testing.assert_equal(joiner.parts(everyone[0], trains=True), (expected, 4))
    everyone.append(collate((1, 2, 3)))
    with pytest.raises(InputError, match=r"\[2, 5\] on one rank and \[3, 5\] on another"):
        joiner.parts(everyone[0], trains=True)


@pytest.mark.parametrize("mesh", ["dp=2", "dp=2,tp=2"])
def test_only_the_embeddings_cross_the_batch_axis(source, mesh):
    task = task_for(source, mesh, loss="contrastive", pooling="mean")
    shipped = ShardedEngine(task, None, lambda *_: None).compiled.shipped
    graph = onnx.load_from_string(shipped.model.tobytes()).graph
    floats = [v for v in graph.value_info if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    dims = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in floats}
    moved = [
        (node.op_type, sorted(dims[name]))
        for node in collectives(shipped)
        for name in node.input
        if b"dp" in onnx.helper.get_node_attr_value(node, "axes") and dims.get(name)
    ]
    assert moved == [("AllGather", [0, WIDTH]), ("ReduceScatter", [0, WIDTH])]
    layouts = task.manager[Layouts].ops.items()
    products = [layout for op, layout in layouts if op.rule.flops]
    assert len(products) == 9
    assert all("dp" in layout.axes for layout in products)


def test_the_planner_counts_the_rows_that_all_ranks_bring(source, monkeypatch):
    monkeypatch.setattr(preparation, "find_launcher", lambda: SimpleNamespace(rank=0, size=4))
    options = {"head": 3, "ranks": 1, "typical_batch": texts(3), "local_batches": True}
    plan = preparation.Preparation(source, None, **options).choice.plan
    assert re.search(rf"\b12\b.*\b{TOKENS}\b", str(plan.input_sizes))


def test_the_planner_sees_the_texts_of_a_pair_as_rows(source, folder):
    run = {"loss": "contrastive", "ranks": 1, "batch_size": 3, "save_plan": "plan.toml"}
    graphshard.train(source, "out.onnx", data=texts(3, 2), **run)
    assert read_plan(None, None, "plan.toml").input_sizes["input_ids", 0] == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": "max", "head": 2}, "choose one of mean, first"),
        ({"head": 0}, "--head is 0"),
        ({"head": 10**9}, "past the limit"),
        ({"pooling": "mean"}, "add --head N for a classifier"),
        ({"head": 1, "loss": "cross-entropy"}, "always 0"),
        ({"head": 3, "loss": "span"}, "needs --head 2"),
        ({"head": 2, "loss": "span", "pooling": "mean"}, "leave out --pooling"),
        ({"head": 2, "loss": "contrastive"}, "leave out --head"),
        ({"head": 2, "loss": "output:last_hidden_state"}, "would not read --head"),
        ({"head": 2, "similarity_scale": 3}, "--similarity-scale is for contrastive"),
        ({"loss": "contrastive", "accumulate": 2}, "--accumulate would change"),
        ({"loss": "contrastive", "engine": "ort-training"}, "cannot serve --loss contrastive"),
    ],
)
def test_bad_choices(source, options, message):
    with pytest.raises(InputError, match=message):
        Trainer(source, mesh="dp=1", **options)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"head": 3}, texts(4) | {"labels": np.arange(4) % 3}, "add --pooling mean"),
        ({"head": 3, "loss": "bce"}, texts(4) | {"labels": np.ones((4, 3))}, "add --pooling mean"),
        ({"head": 3, "pooling": "mean"}, texts(4) | {"labels": np.arange(4)}, "has 3 classes"),
        ({}, texts(4) | {"labels": np.arange(4)}, "and --head N for N classes"),
        ({"loss": "contrastive"}, texts(4), r"takes 3 dimensions, \[rows, k, ...\]"),
        ({"loss": "contrastive"}, texts(4, 1), "an anchor, its positive"),
    ],
)
def test_bad_data(source, folder, options, data, message):
    with pytest.raises(InputError, match=message):
        graphshard.train(source, "out.onnx", data=data, mesh="dp=1", **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("last_hidden_state", "logits", "the model gives 'logits'"),
        ("attention_mask", "input_1", "cannot tell one among 'input_ids', 'input_1'"),
    ],
)
def test_a_model_that_cannot_be_pooled(tmp_path, old, new, message):
    source = save(tmp_path / "in.onnx", Encoder.text.replace(old, new), Encoder().state_dict())
    with pytest.raises(InputError, match=message):
        task_for(source, pooling="mean", head=2)


def test_a_vector_takes_a_head_but_no_pooling(tmp_path):
    source = Mlp().export(tmp_path / "in.onnx")
    assert head_of(task_for(source, head=2))[0].shape == (5, 2)
    assert task_for(source, loss="contrastive").head.outputs == []
    with pytest.raises(InputError, match="pooled already"):
        task_for(source, pooling="mean", head=2)


class Shaken(torch.nn.Module):
    """Its last step differs in training."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 6)

    def forward(self, x):
        return self.layer(x) * 3 if self.training else self.layer(x)


@pytest.mark.full
def test_a_head_reads_what_the_module_gives_in_training(folder):
    module, x, labels = Shaken(), torch.randn(5, 3, 4), torch.arange(5) % 2
    graphshard.export(module, "in.onnx", [x], training=True)
    weight, bias = map(torch.tensor, head_of(task_for("in.onnx", pooling="mean", head=2)))
    batch = {"x": x.numpy(), "labels": labels.numpy()}
    with Trainer("in.onnx", mesh="dp=1", pooling="mean", head=2) as trainer:
        for training, found in (False, trainer.evaluate(batch)), (True, trainer.step(batch).loss):
            logits = module.train(training)(x).mean(1) @ weight + bias
            assert found == pytest.approx(functional.cross_entropy(logits, labels).item(), 1e-5)
