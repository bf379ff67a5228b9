"""`graphshard export` of Hugging Face folders, against the models in torch."""

import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import graphshard
from graphshard.cli import app
from tests.harness import assert_same, run_stock

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.full

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
IDS = np.random.default_rng(0).integers(3, 50, (3, 9))
MASK = (np.arange(9) < np.array([[9], [6], [4]])).astype(np.int64)


def saved(folder, class_name, **config):
    import transformers

    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**config)).eval()
    model.save_pretrained(folder / "model")
    return model, folder / "model"


def logits(model, **feed):
    with torch.no_grad():
        return {"logits": model(**{k: torch.tensor(x) for k, x in feed.items()}).logits.numpy()}


def test_the_model_s_own_head(tmp_path):
    model, folder = saved(tmp_path, "GPT2LMHeadModel", **SIZES)
    result = graphshard.export(folder, tmp_path / "out.onnx")
    assert (result.new_parameters, result.parameters) == ([], model.num_parameters())
    names = {tensor.name for tensor in onnx.load(result.path).graph.initializer}
    assert names & model.state_dict().keys() == dict(model.named_parameters()).keys()
    feed = {"input_ids": IDS, "attention_mask": MASK}
    assert_same(run_stock(result.path, feed), logits(model, **feed))


def test_a_cache_from_empty_to_one_token(tmp_path):
    config = SIZES | {"num_key_value_heads": 2, "intermediate_size": 24}
    model, folder = saved(tmp_path, "LlamaForCausalLM", **config)
    path = graphshard.export(folder, tmp_path / "out.onnx", kv_cache=True).path
    slots = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    cache = {slot: np.zeros((3, 2, 0, 4), np.float32) for slot in slots}
    pieces = []
    for start, stop in (0, 6), (6, 8), (8, 9):
        feed = {f"past_key_values.{slot}": array for slot, array in cache.items()} | {
            "input_ids": IDS[:, start:stop].copy(),
            "attention_mask": np.ones((3, stop), np.int64),
            "position_ids": np.tile(np.arange(start, stop), (3, 1)),
        }
        found = run_stock(path, feed)
        cache = {slot: found[f"present.{slot}"] for slot in slots}
        pieces.append(found["logits"])
    assert_same({"logits": np.concatenate(pieces, 1)}, logits(model, input_ids=IDS))


def test_the_command_gives_a_new_head(tmp_path):
    model, folder = saved(tmp_path, "BertForSequenceClassification", **SIZES, intermediate_size=8)
    path = tmp_path / "out.onnx"
    result = CliRunner().invoke(app, ["export", str(folder), str(path), "--labels", "7"])
    assert result.exit_code == 0
    assert "start at random, so train them: classifier.bias, classifier.weight\n" in result.stderr
    weights = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    model.classifier = torch.nn.Linear(16, 7)
    head = {name: torch.tensor(weights[f"classifier.{name}"]) for name in ("weight", "bias")}
    model.classifier.load_state_dict(head)
    feed = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": MASK}
    assert_same(run_stock(path, feed), logits(model, **feed))


def test_spare_weights_are_named(tmp_path):
    model, folder = saved(tmp_path, "BertForPreTraining", **SIZES, intermediate_size=8)
    configured(architectures=["BertForMaskedLM"])(model, folder)
    result = CliRunner().invoke(app, ["export", str(folder), str(tmp_path / "out.onnx")])
    assert "not used: bert.pooler.dense.bias, bert.pooler.dense.weight, cls.seq" in result.stderr
    feed = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": MASK}
    expected = model(**{name: torch.tensor(x) for name, x in feed.items()}).prediction_logits
    assert_same(run_stock(tmp_path / "out.onnx", feed), {"logits": expected.detach().numpy()})


def test_a_loop_over_the_tokens_needs_a_length(tmp_path):
    model, folder = saved(tmp_path, "MambaForCausalLM", **SIZES | {"num_hidden_layers": 1})
    command = ["export", str(folder), str(tmp_path / "out.onnx")]
    with pytest.raises(graphshard.InputError, match="one size of sequence: give --dim sequence=N"):
        graphshard.export(*command[1:])
    assert CliRunner().invoke(app, [*command, "--dim", "sequence=2"]).exit_code == 0
    feed = {"input_ids": IDS[:, 3:5].copy(), "attention_mask": MASK[:, 3:5].copy()}
    assert_same(run_stock(command[2], feed), logits(model, **feed))


def test_a_failed_trace_prints_no_graph(tmp_path, capfd):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(
        graphshard.InputError, match=r"tensor's value, in test_pretrained.py.*x.sum"
    ):
        graphshard.export(Branching(), tmp_path / "out.onnx", [torch.ones(2, 3)])
    assert capfd.readouterr() == ("", "")


def only_a_pickle(model, folder):
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def an_index_of_pickles(model, folder):
    only_a_pickle(model, folder)
    index = {"metadata": {}, "weight_map": dict.fromkeys(model.state_dict(), "pytorch_model.bin")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def configured(**changes):
    def change(model, folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return change


def a_config_that_names_a_pickle(model, folder):
    configured(transformers_weights="adapter_model.bin")(model, folder)
    torch.save(model.state_dict(), folder / "adapter_model.bin")


def its_own_code(model, folder):
    configured(model_type="mine", auto_map={"AutoConfig": "mine.Config"})(model, folder)
    (folder / "mine.py").write_text("raise SystemExit('this code ran')")


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (only_a_pickle, {}, "not in safetensors files"),
        (an_index_of_pickles, {}, "not in safetensors files"),
        (a_config_that_names_a_pickle, {}, "not in safetensors files"),
        (its_own_code, {}, "comes with code of its own"),
        (configured(n_embd=8), {}, "does not have the shape"),
        (lambda _, folder: (folder / "model.safetensors").write_text("cut"), {}, "cannot load"),
        (lambda _, folder: (folder / "config.json").unlink(), {}, "has no config.json"),
        (configured(n_layer=3), {}, "lacks transformer.h.2"),
        (configured(n_layer=3), {"task": "ner"}, "lacks transformer.h.2"),
        (configured(n_layer=1), {"task": "causal-lm"}, "a layer more than its config"),
        (configured(architectures=["MyGPT"]), {}, "saved from a MyGPT.*choose a --task"),
        (configured(architectures=["pipeline"]), {}, "saved from a pipeline"),
        (configured(tie_word_embeddings=False), {}, "would start lm_head.weight at random"),
        (None, {"task": "poetry"}, "unknown task 'poetry'"),
        (None, {"task": "image-classification"}, "has no image-classification head"),
        (None, {"labels": 3}, "needs a classification --task"),
        (None, {"task": "ner", "labels": 0}, "--labels is 0"),
        (None, {"task": "ner", "kv_cache": True}, "needs --task text-generation"),
        (None, {"dims": {"length": 9}}, "names 'length', but the model has batch, sequence"),
        (None, {"dims": {"sequence": 0}}, "give a number from 1"),
        (None, {"dims": {"sequence": 10**9}}, "too large"),
        (None, {"dims": {"batch": 1}, "kv_cache": True}, "a cache needs dynamic sizes"),
        (None, {"opset": 9}, "--opset is 9"),
    ],
)
def test_bad_input(tmp_path, damage, options, message):
    model, folder = saved(tmp_path, "GPT2LMHeadModel", **SIZES)
    if damage:
        damage(model, folder)
    with pytest.raises(graphshard.InputError, match=message):
        graphshard.export(folder, tmp_path / "out.onnx", **options)
    assert list(tmp_path.iterdir()) == [folder]
