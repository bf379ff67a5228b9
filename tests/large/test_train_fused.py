"""Published models with fused ops follow transformers, and run where they ran before."""

import shutil
from functools import cache

import numpy as np
import onnxruntime_genai as genai
import pytest
import torch
import transformers

import graphshard
from models.feeds import SMOLLM
from tests.harness import run_stock
from tests.training.reference import train_in_torch
from tests.training.test_programs import kinds

pytestmark = pytest.mark.full
IDS = np.random.default_rng(0).integers(1000, 9000, size=(3, 6))
MASK = (np.arange(6) < np.array([[6], [3], [5]])).astype(np.int64)
TEXT = {"input_ids": IDS, "attention_mask": MASK}
TARGETS = np.random.default_rng(1).normal(size=(3, 6, 384)).astype(np.float32)
BATCHES = {
    "minilm_fused": [TEXT | {"token_type_ids": 1 - MASK, "labels": TARGETS}] * 2,
    "genai_fp32": [TEXT | {"labels": np.where(MASK, IDS, -100)}] * 2,
}
OPTIONS = {
    "minilm_fused": {"loss": "mse", "optimizer": "sgd", "lr": 0.05},
    "genai_fp32": {"loss": "causal-lm", "optimizer": "sgd", "lr": 1e-3},
}


@cache
def reference(name):
    if name == "genai_fp32":
        module = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    else:
        drops = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        source = "sentence-transformers/all-MiniLM-L6-v2"
        module = transformers.AutoModel.from_pretrained(source, **drops)
    return train_in_torch(module, BATCHES[name], **OPTIONS[name])


@pytest.fixture(scope="module", autouse=True)
def _forget_references():
    yield
    reference.cache_clear()


def train(corpus, name, mesh, target=None):
    """Returns the collectives of a micro-batch."""
    source = corpus(name) / "model.onnx"
    with graphshard.Trainer(source, mesh=mesh, strict=True, **OPTIONS[name]) as trainer:
        steps = [trainer.step(batch) for batch in BATCHES[name]]
        if target:
            trainer.save(target)
        found = [(step.loss, step.grad_norm) for step in steps]
        np.testing.assert_allclose(found, reference(name)[1], rtol=1e-3)
        return kinds(trainer._engine.compiled.shipped)


@pytest.mark.parametrize("mesh", ["dp=2", "tp=2", "fsdp=2", "pp=2"])
def test_fused_minilm(corpus, mesh, tmp_path):
    sent = train(corpus, "minilm_fused", mesh, tmp_path / "tuned.onnx")
    if mesh == "tp=2":
        assert sent == {"AllReduce": 6 * 4 + 1}
    batch = BATCHES["minilm_fused"][0]
    with torch.no_grad():
        inputs = {name: array for name, array in batch.items() if name != "labels"}
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        expected = reference("minilm_fused")[0](**tensors)[0]
    found = run_stock(tmp_path / "tuned.onnx", inputs)["last_hidden_state"]
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_the_genai_builders_model_by_batch_and_in_stages(corpus):
    train(corpus, "genai_fp32", "fsdp=2,pp=2")


def test_the_genai_builders_model_by_head_and_then_in_genai(corpus, tmp_path):
    sent = train(corpus, "genai_fp32", "tp=2", tmp_path / "model.onnx")
    assert sent == {"AllReduce": 30 * 4 + 3, "If": 1}  # in which the softmax's statistics cross
    shutil.copy(corpus("genai_fp32") / "genai_config.json", tmp_path)
    model = genai.Model(str(tmp_path))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(IDS[0])
    with torch.no_grad():
        expected = reference("genai_fp32")[0](torch.tensor(IDS[:1])).logits
    np.testing.assert_allclose(generator.get_output("logits"), expected, atol=1e-2)
