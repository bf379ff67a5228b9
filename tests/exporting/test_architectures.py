"""An export is the model that was saved, and trains with the loss that transformers gives it."""

import random
import re

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.exporting.pretrained import load_pretrained
from tests.harness import run_stock
from tools import architectures

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.full

RNG = np.random.default_rng(0)
LAYER = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = LAYER | {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = LAYER | {"image_size": 16, "patch_size": 8}
EXPERTS = TEXT | {"num_key_value_heads": 2, "num_local_experts": 3}
SIDES = ("encoder", "decoder")
BART = {"d_model": 16, "vocab_size": 50} | {
    f"{side}_{key}": n
    for side in SIDES
    for key, n in {"layers": 1, "attention_heads": 2, "ffn_dim": 8}.items()
}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 50}
RESNET = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
BACKBONE = RESNET | {"model_type": "resnet", "out_features": ["stage1"]}
MULTI_LABEL = "multi_label_classification"
WAVES = TEXT | {"conv_dim": [8, 8], "conv_stride": [5, 4], "conv_kernel": [10, 4]}

IDS = RNG.integers(3, 49, (3, 9))
MASK = (np.arange(9) < np.array([[9], [6], [7]])).astype(np.int64)
WORDS = {"input_ids": IDS, "attention_mask": MASK}
TYPED = WORDS | {"token_type_ids": 1 - MASK}
TOKENS = {"labels": np.where(MASK, IDS, -100)}
IMAGES = {"pixel_values": RNG.normal(size=(3, 3, 16, 16)).astype("f")}

# The class, its config, its inputs, and its labels if it has a default loss.
CASES = {
    "question answering": (
        "BertForQuestionAnswering",
        TEXT,
        TYPED,
        {"start_positions": np.array([-1, 3, 20]), "end_positions": np.array([9, 9, 4])},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        T5 | {"decoder_start_token_id": 0},
        WORDS | {"decoder_input_ids": IDS[:, :4].copy()},
        {"labels": TOKENS["labels"][:, 2:].copy()},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": 49,
            "vision_feature_layer": -1,
        },
        WORDS | IMAGES | {"input_ids": np.where(np.arange(9) < 4, 49, IDS)},
        TOKENS,
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        WAVES,
        {
            "input_values": RNG.normal(size=(3, 333)).astype("f"),
            "attention_mask": np.ones((3, 333), int),
        },
        None,
    ),
}


def saved(folder, name, config):
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**config)).eval()
    model.save_pretrained(folder / "model")
    return model, folder / "model"


def call(model, feed):
    with torch.no_grad():
        return model(**{name: torch.tensor(array) for name, array in feed.items()})


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_default_loss(tmp_path, case):
    name, config, feed, labels = CASES[case]
    model, folder = saved(tmp_path, name, config)
    result = graphshard.export(folder, tmp_path / "out.onnx")
    assert set(result.inputs) == set(feed)
    assert (result.new_parameters, result.parameters) == ([], model.num_parameters())
    found = run_stock(result.path, feed)
    for key, tensor in call(model, feed).items():
        if isinstance(tensor, torch.Tensor):
            np.testing.assert_allclose(found[key], tensor, atol=2e-5, err_msg=key)
    if labels is None:
        with pytest.raises(graphshard.InputError, match="no default loss"):
            graphshard.Trainer(result.path, mesh="dp=1")
        return
    batch = {key: a for key, a in feed.items() if key != "decoder_input_ids"} | labels
    with graphshard.Trainer(result.path, mesh="dp=1", accumulate=2) as trainer:
        assert trainer.step(batch).loss == pytest.approx(call(model, batch).loss.item(), rel=1e-5)
        trainer.save(tmp_path / "trained.onnx")
    records = (onnx.load(path).metadata_props for path in (result.path, tmp_path / "trained.onnx"))
    assert next(records) == next(records)


@pytest.mark.parametrize(
    ("name", "config", "loss"),
    [
        ("BertForMaskedLM", TEXT, "cross-entropy"),
        ("BertForSequenceClassification", TEXT | {"num_labels": 1}, "mse"),
        ("BertForSequenceClassification", TEXT | {"problem_type": "regression"}, "mse"),
        ("BartForSequenceClassification", BART, "cross-entropy"),
        ("GPT2LMHeadModel", TEXT, "causal-lm"),
        ("BartForCausalLM", BART, "cross-entropy"),  # it does not shift
        ("ResNetForImageClassification", RESNET, "cross-entropy"),
        ("MixtralForCausalLM", EXPERTS | {"output_router_logits": True}, None),
        ("BertModel", TEXT, None),
        ("BertForPreTraining", TEXT, None),
        ("BertForSequenceClassification", TEXT | {"problem_type": MULTI_LABEL}, "bce"),
        ("BertForMultipleChoice", TEXT, "cross-entropy"),
        ("LayoutLMForTokenClassification", TEXT, "cross-entropy"),
        ("MixtralForCausalLM", EXPERTS, "causal-lm"),
        ("CLIPModel", {"text_config": TEXT, "vision_config": VISION}, None),
        ("DetrForObjectDetection", BART | {"backbone_config": BACKBONE}, None),
    ],
)
def test_the_recorded_loss(tmp_path, name, config, loss):
    model, folder = saved(tmp_path, name, config)
    loaded = load_pretrained(str(folder), None, None, False, 0, {})
    assert loaded.record.get("graphshard.loss") == loss
    torch.testing.assert_close(loaded.call.module.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("LukeModel", TEXT | {"entity_vocab_size": 9}, "no example is known for .*'entity_ids'"),
        ("BigBirdModel", TEXT, "exports for only one size of sequence"),
    ],
)
def test_refusals(tmp_path, name, config, message):
    with pytest.raises(graphshard.InputError, match=message):
        graphshard.export(saved(tmp_path, name, config)[1], tmp_path / "out.onnx")


@pytest.mark.parametrize("place", range(3))
def test_a_seeded_part_of_the_sweep(tmp_path, place):
    row = re.search(r"^\| exported \| \d+ \| (.*) \|$", architectures.PAGE.read_text("utf-8"), re.M)
    kind = random.Random(0).sample(row[1].split(", "), 3)[place]
    result = architectures.export(architectures.seeded_classes()[kind], tmp_path)
    assert result == {"outcome": "exported", "detail": ""}, kind
    result = architectures.shard(tmp_path)
    assert not result["problem"], kind
    assert max(result["weights"], result["flops"]) < 1, kind
