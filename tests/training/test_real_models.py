"""Small GPT-2, Llama, BERT and ResNet follow single-process torch for 20 steps, on each mesh."""

import math
from functools import cache

import numpy as np
import pytest
import torch

import graphshard
from tests.training.reference import assert_agrees, curve, train_in_torch

pytestmark = pytest.mark.full
VOCABULARY = 101
MESHES = ["dp=1", "dp=2", "tp=2", "fsdp=2", "dp=2,tp=2", "cp=2"]
ADAMW = {"lr": 1e-3, "clip_norm": 1.0, "accumulate": 2}
OPTIONS = {
    "gpt2": ADAMW | {"loss": "causal-lm"},
    "llama": ADAMW | {"loss": "causal-lm"},
    "bert": ADAMW,
    "resnet": {"optimizer": "sgd", "lr": 0.01, "momentum": 0.9, "clip_norm": 1.0, "accumulate": 2},
}


def build(name, dropout=0.0):
    """Each transformer has 3 heads, or 3 groups of them, which 2 ranks cannot share evenly."""
    import transformers as hf

    torch.manual_seed(0)
    text = {"vocab_size": VOCABULARY, "hidden_size": 48, "num_hidden_layers": 2, "use_cache": False}
    if name == "gpt2":
        drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        ends = {"bos_token_id": 0, "eos_token_id": 0}
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_head=3, n_positions=32, **text, **drops, **ends))
    text |= {"intermediate_size": 80, "max_position_embeddings": 32}
    if name == "llama":
        heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
        return hf.LlamaForCausalLM(hf.LlamaConfig(**heads, **text))
    if name == "bert":
        drops = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
        config = hf.BertConfig(num_attention_heads=3, num_labels=3, **text, **drops)
        return hf.BertForSequenceClassification(config)
    sizes = {"embedding_size": 8, "hidden_sizes": [24, 40], "depths": [1, 1]}
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=3, **sizes))


def batch(name, seed):
    """5 rows. In every other batch, the second of two ranks has only ignored labels."""
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=5)
    if name == "resnet":
        inputs = {"pixel_values": random.normal(size=(5, 3, 24, 24)).astype(np.float32)}
    else:
        ids = random.integers(1, VOCABULARY, size=(5, 9 + seed % 3))
        mask = np.arange(ids.shape[1]) < random.integers(4, 12, size=(5, 1))
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        labels = labels if name == "bert" else np.where(mask, ids, -100)
    if seed % 2:
        labels[[2, 4]] = -100
    return inputs | {"labels": labels}


def export(module, name, path):
    inputs = {key: array for key, array in batch(name, 0).items() if key != "labels"}
    return graphshard.export(module, path, inputs, training=True).path


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    @cache
    def prepare(name):
        module, batches = build(name), [batch(name, seed) for seed in range(20)]
        source = export(module, name, tmp_path_factory.mktemp(name) / "in.onnx")
        return source, batches, *train_in_torch(module, batches, **OPTIONS[name])

    return prepare


@pytest.mark.parametrize(
    ("name", "mesh"), [(n, m) for n in OPTIONS for m in MESHES if (n, m) != ("resnet", "cp=2")]
)
def test_follows_torch(prepared, name, mesh, tmp_path):
    source, batches, expected, history = prepared(name)
    with graphshard.Trainer(source, mesh=mesh, strict=True, **OPTIONS[name]) as trainer:
        found = curve(map(vars, map(trainer.step, batches)))
        trainer.save(tmp_path / "out.onnx")
    np.testing.assert_allclose(found, history, rtol=1e-3)
    assert_agrees(tmp_path / "out.onnx", expected, batch(name, 20))
    assert {w.name for w in trainer.weights if not w.frozen} == dict(
        expected.named_parameters()
    ).keys()
    specs = [weight.spec for weight in trainer._engine.compiled.weights.values()]
    sizes = np.array([(math.prod(spec.local_shape(0)), math.prod(spec.shape)) for spec in specs])
    if "fsdp" in mesh:  # all but the weights under 1 KB
        uneven = {(own, whole) for own, whole in sizes if whole >= 256 and 2 * own != whole}
        assert uneven <= {(51 * 48, VOCABULARY * 48)}  # a table is cut between its rows
    if "tp" in mesh:
        assert sizes[:, 0].sum() <= 0.8 * sizes[:, 1].sum()


def test_dropout_gives_the_same_losses_on_any_mesh(tmp_path):
    source = export(build("gpt2", dropout=0.2), "gpt2", tmp_path / "in.onnx")
    curves = []
    for mesh in "dp=1", "dp=2,tp=2", "cp=2":
        with graphshard.Trainer(source, mesh=mesh, strict=True, **OPTIONS["gpt2"]) as trainer:
            without = trainer.evaluate(batch("gpt2", 0))
            curves.append(curve(vars(trainer.step(batch("gpt2", seed))) for seed in range(5)))
        assert abs(curves[-1][0, 0] - without) > 1e-3
        np.testing.assert_allclose(curves[-1], curves[0], rtol=1e-4)
