"""An export is the model that was saved, and trains with the loss that transformers gives it."""

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.exporting.pretrained import load_pretrained
from tests.harness import run_stock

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
WAVES = TEXT | {"conv_dim": [8, 8], "conv_stride": [5, 4], "conv_kernel": [10, 4]}

IDS = RNG.integers(3, 49, (3, 9))
MASK = (np.arange(9) < np.array([[9], [6], [7]])).astype(np.int64)
WORDS = {"input_ids": IDS, "attention_mask": MASK}
TYPED = WORDS | {"token_type_ids": 1 - MASK}
TOKENS = {"labels": np.where(MASK, IDS, -100)}
IMAGES = {"pixel_values": RNG.normal(size=(3, 3, 16, 16)).astype("f")}
CLASSES = {"labels": np.array([1, 0, 1])}

# The class, its config, its inputs, and its labels if it has a default loss.
CASES = {
    "question answering": (
        "BertForQuestionAnswering",
        TEXT,
        TYPED,
        {"start_positions": np.array([-1, 3, 20]), "end_positions": np.array([9, 9, 4])},
    ),
    "multi-label": (
        "BertForSequenceClassification",
        TEXT | {"num_labels": 3, "problem_type": "multi_label_classification"},
        TYPED,
        {"labels": np.eye(3, dtype="f")},
    ),
    "multiple choice": (
        "BertForMultipleChoice",
        TEXT,
        {name: np.stack([a, a[::-1]], 1) for name, a in TYPED.items()},
        CLASSES,
    ),
    "two heads": ("BertForPreTraining", TEXT, TYPED, None),
    "boxes": (
        "LayoutLMForTokenClassification",
        TEXT | {"num_labels": 50},
        TYPED | {"bbox": np.sort(RNG.integers(0, 99, (3, 9, 4)))},
        TOKENS,
    ),
    "experts": ("MixtralForCausalLM", EXPERTS, WORDS, TOKENS),
    "mpt": (
        "MptForCausalLM",
        {"d_model": 16, "n_heads": 2, "n_layers": 1, "vocab_size": 50},
        WORDS,
        TOKENS,
    ),
    "t5": (
        "T5ForConditionalGeneration",
        T5 | {"decoder_start_token_id": 0},
        WORDS | {"decoder_input_ids": IDS[:, :4].copy()},
        {"labels": TOKENS["labels"][:, 2:].copy()},
    ),
    "swin": (
        "SwinForImageClassification",
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2],
            "num_heads": [2],
            "window_size": 4,
        },
        IMAGES,
        CLASSES,
    ),
    "clip": (
        "CLIPModel",
        {"text_config": TEXT, "vision_config": VISION, "projection_dim": 8},
        WORDS | {"pixel_values": IMAGES["pixel_values"][:1]},
        None,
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
    "detr": (
        "DetrForObjectDetection",
        BART | {"backbone_config": RESNET | {"model_type": "resnet", "out_features": ["stage1"]}},
        IMAGES | {"pixel_mask": np.tri(16, dtype=np.int64)[None].repeat(3, 0)},
        None,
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
    ],
)
def test_the_recorded_loss(tmp_path, name, config, loss):
    model, folder = saved(tmp_path, name, config)
    loaded = load_pretrained(str(folder), None, None, False, 0)
    assert loaded.record.get("graphshard.loss") == loss
    torch.testing.assert_close(loaded.call.module.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("LukeModel", TEXT | {"entity_vocab_size": 9}, "no example is known for .*'entity_ids'"),
        ("MambaForCausalLM", TEXT, "exports for only one size"),
    ],
)
def test_refusals(tmp_path, name, config, message):
    with pytest.raises(graphshard.InputError, match=message):
        graphshard.export(saved(tmp_path, name, config)[1], tmp_path / "out.onnx")
