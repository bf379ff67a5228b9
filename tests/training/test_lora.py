"""LoRA against torch and peft, and what it writes in stock onnxruntime."""

import copy
import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import safetensors.numpy
import torch
from torch.nn.utils import parametrize

import graphshard
from graphshard.errors import InputError
from graphshard.training.preparation import Preparation
from tests.training.reference import assert_agrees, curve, train_in_torch, weights_of
from tests.training.toys import Decoder, Mlp

LAYERS = ("wq", "wk", "wv", "wo", "up", "down")
LOOP = {"loss": "causal-lm", "lr": 0.02}


class LowRank(torch.nn.Module):
    def __init__(self, a, b, scale):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.tensor(each)) for each in (a, b))
        self.scale = scale

    def forward(self, weight):
        return weight + self.scale * self.a @ self.b


def adapted(module, start, scale=2.0, also=()):
    module = copy.deepcopy(module)
    for name, weight in list(module.named_parameters()):
        weight.requires_grad_(name in also)
        if f"{name}.lora_A.weight" in start:
            factors = start[f"{name}.lora_A.weight"], start[f"{name}.lora_B.weight"]
            parametrize.register_parametrization(module, name, LowRank(*factors, scale))
    return module


def read_adapter(path):
    values = ort.AdapterFormat.read_adapter(str(path)).get_parameters()
    return {name: value.numpy().copy() for name, value in values.items()}


def run(path, batch, adapter=None):
    session, options = ort.InferenceSession(path), ort.RunOptions()
    if adapter:
        loaded = ort.LoraAdapter()
        loaded.Load(str(adapter))
        options.add_active_adapter(loaded)
    return session.run(None, {i.name: batch[i.name] for i in session.get_inputs()}, options)[0]


def ops_of(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Three steps on one rank: the folder with what was saved, the data, and the steps."""
    folder, batches = tmp_path_factory.mktemp("lora"), [Decoder.data(4, seed) for seed in range(3)]
    source = Decoder().export(folder / "in.onnx", save_as_external_data=True, location="in.data")
    with graphshard.Trainer(source, lora=3, unfreeze="gain", **LOOP) as trainer:
        trainer.save(folder / "start.onnx", adapter=folder / "start.onnx_adapter")
        history = [vars(trainer.step(batches[0]))]
        trainer.checkpoint(folder / "run")
        history += [vars(trainer.step(batch)) for batch in batches[1:]]
        trainer.save(folder / "merged.onnx")
        trainer.save(folder / "open.onnx", adapter=folder / "open.onnx_adapter")
    return folder, batches, curve(history)


def test_the_steps_and_the_merged_model_are_torchs(trained):
    folder, batches, found = trained
    start = read_adapter(folder / "start.onnx_adapter")
    assert start.keys() == {"gain", *(f"{n}.lora_{f}.weight" for n in LAYERS for f in "AB")}
    assert not start["up.lora_B.weight"].any()
    assert 0.9 < np.abs(start["down.lora_A.weight"]).max() * 40**0.5 <= 1
    module, expected = train_in_torch(adapted(Decoder(), start, also=["gain"]), batches, **LOOP)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert_agrees(folder / "merged.onnx", module, batches[0], 1e-4)
    assert ops_of(folder / "merged.onnx") == ops_of(folder / "in.onnx")
    before, after = weights_of(folder / "in.onnx"), weights_of(folder / "merged.onnx")
    assert {name for name in after if (after[name] != before[name]).any()} == {*LAYERS, "gain"}


def test_the_adapter_file_turns_the_base_model_into_the_trained_one(trained):
    folder, (batch, *_), _ = trained
    onnx.checker.check_model(folder / "open.onnx", full_check=True)
    base, tuned = run(folder / "in.onnx", batch), run(folder / "merged.onnx", batch)
    assert np.abs(base - tuned).max() > 0.1
    np.testing.assert_allclose(run(folder / "open.onnx", batch), base, atol=1e-5)
    found = run(folder / "open.onnx", batch, folder / "open.onnx_adapter")
    np.testing.assert_allclose(found, tuned, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": "tp=2"},
        *(
            pytest.param(options, marks=pytest.mark.full)
            for options in (
                {"mesh": "fsdp=2"},
                {"mesh": "cp=2"},
                {"mesh": "pp=2", "accumulate": 2},
                {"mesh": "dp=2,tp=2"},
                {"ranks": 2},
            )
        ),
    ],
    ids=str,
)
def test_a_checkpoint_goes_on_alike_on_any_mesh(trained, tmp_path, options):
    folder, batches, expected = trained
    with graphshard.Trainer(folder / "in.onnx", resume=folder / "run", **options) as trainer:
        found = curve([vars(trainer.step(batch)) for batch in batches[1:]])
        trainer.save(tmp_path / "out.onnx")
    np.testing.assert_allclose(found, expected[1:], rtol=1e-4)
    tuned = run(folder / "merged.onnx", batches[0])
    np.testing.assert_allclose(run(tmp_path / "out.onnx", batches[0]), tuned, atol=1e-3)


def pefts_file(folder, **shapes):
    """For `Mlp`, at rank 2 and alpha 1. Returns the factors as `adapted` takes them."""
    depth, width = Mlp().w1.shape
    random, shapes = np.random.default_rng(0), {"A": (2, depth), "B": (width, 2)} | shapes
    made = {
        f"w1.lora_{f}.weight": random.normal(size=s).astype("f") for f, s in shapes.items() if s
    }
    stored = {f"base_model.model.{name}": array for name, array in made.items()}
    safetensors.numpy.save_file(stored, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 1}))
    return {name: array.T for name, array in made.items()}


def test_adapters_start_from_pefts_or_from_an_adapter_file(folder):
    source, start = Mlp().export("in.onnx"), pefts_file(folder)
    batches = [Mlp.data(8, seed) for seed in range(3)]
    options = {"lora": 2, "lora_alpha": 1, "lora_from": folder, "adapter": "a.onnx_adapter"}
    done = graphshard.train(source, "out.onnx", data=batches, no_decay="b*", **options)
    module, expected = train_in_torch(adapted(Mlp(), start, 0.5), batches)
    np.testing.assert_allclose(curve(done.history), expected, rtol=1e-4)
    assert_agrees("out.onnx", Mlp(), batches[0])
    # At another alpha, they still start as the model that they were.
    for file, wanted in (folder, adapted(Mlp(), start, 0.5)), ("a.onnx_adapter", module):
        (adapter,) = Preparation("out.onnx", None, lora=2, lora_from=file).task.adapters.all
        change = (wanted.w1 - Mlp().w1).detach()
        np.testing.assert_allclose(adapter.scale * adapter.a @ adapter.b, change, atol=1e-4)


def test_a_run_goes_on_from_an_adapter_file_with_its_head(folder):
    batch, options = Mlp.data(8), {"lora": 2, "lr": 0.1}
    files = {"data": [batch] * 2, "eval_data": batch, "adapter": "a.onnx_adapter"}
    first = graphshard.train(Mlp().export("in.onnx"), "out.onnx", head=30, **files, **options)
    again = graphshard.train(
        "out.onnx", "o.onnx", data=batch, lora_from="a.onnx_adapter", **options
    )
    assert again.history[0]["loss"] == pytest.approx(first.history[-1]["eval_loss"], rel=1e-5)
    starts = None, "a.onnx_adapter"
    base, tuned = (Preparation("out.onnx", None, lora_from=each, **options) for each in starts)
    assert base.task.identity == tuned.task.identity  # so --resume does not need the file
    assert ["--lora-from" in " ".join(each.warnings) for each in (base, tuned)] == [True, False]


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ({}, {"lora": None}, "--lora-from needs --lora"),
        ({}, {"lora": 3}, r"has shape \[2, \d+\] in .* but must have \[3, "),
        ({}, {"lora_on": "w2"}, "has 'w1.lora_A.weight', which is none of this run's"),
        ({"B": None}, {}, "lacks 'w1.lora_B.weight'"),
        ({}, {"adapter": "adapter_model.safetensors"}, "same file as"),
    ],
)
def test_starting_values_that_do_not_fit_are_named(folder, shapes, options, message):
    pefts_file(folder, **shapes)
    with pytest.raises(InputError, match=message):
        graphshard.Trainer(Mlp().export("in.onnx"), **{"lora": 2, "lora_from": folder} | options)


@pytest.mark.parametrize(("freeze", "matters"), [([], False), (["*.lora_A.*"], True)])
def test_a_run_cannot_resume_with_other_draws_for_a_frozen_factor(folder, freeze, matters):
    source = Mlp().export("in.onnx")
    tasks = [Preparation(source, None, lora=2, freeze=freeze, seed=seed).task for seed in (0, 1)]
    assert (tasks[0].identity != tasks[1].identity) == matters


def test_a_checkpoint_holds_only_what_is_trained(trained):
    folder = trained[0]
    (shard,) = (folder / "run").glob("*/*.safetensors")
    held = sum(array.size for array in safetensors.numpy.load_file(shard).values())
    assert held == 3 * sum(
        array.size for array in read_adapter(folder / "open.onnx_adapter").values()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 4}, "needs --lora 3"),
        ({"lora_alpha": 1}, "needs --lora-alpha 6"),
        ({"lora_on": "up"}, "--lora-on"),
    ],
)
def test_a_checkpoint_refuses_other_adapters(trained, options, message):
    with pytest.raises(InputError, match=message):
        graphshard.Trainer(trained[0] / "in.onnx", resume=trained[0] / "run", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 0}, "--lora is 0"),
        ({"lora": 10**9}, "from 1 to 4,096"),
        ({"lora": 2, "lora_alpha": 0}, "--lora-alpha is 0"),
        ({"lora_alpha": 2}, "--lora-alpha needs --lora"),
        ({"lora_on": "w1"}, "--lora-on needs --lora"),
        ({"adapter": "a.onnx_adapter"}, "--adapter needs --lora"),
        ({"lora": 2, "lora_on": ["w1", "w3"]}, "--lora-on 'w3' matches no value"),
        ({"lora": 2, "lora_on": "b1"}, "'b1' matches no linear layer, such as 'w1'"),
        ({"lora": 2, "freeze": "*", "unfreeze": "b2"}, "no adapter would be trained"),
        ({"lora": 2, "no_decay": "b3"}, "--no-decay 'b3'"),
        ({"lora": 2, "adapter": "in.onnx"}, "same file as"),
        ({"lora": 2, "adapter": "out.onnx"}, "same file as"),
        ({"lora": 2, "adapter": "nowhere/a.onnx_adapter"}, "does not exist"),
    ],
)
def test_bad_options_are_named_and_nothing_is_written(folder, options, message):
    with pytest.raises(InputError, match=message):
        graphshard.train(Mlp().export("in.onnx"), "out.onnx", data=Mlp.data(8), **options)
    assert [file.name for file in folder.iterdir()] == ["in.onnx"]


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_losses_equal_pefts(folder, family):
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.2}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    ids = np.random.default_rng(0).integers(1, 48, size=(5, 4, 9))
    if family == "llama":
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, tie_word_embeddings=True)
        module, labels, loss = transformers.LlamaForCausalLM(config), ids, "causal-lm"
        options, targets = {}, "all-linear"
    else:
        sizes |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        module = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
        labels, loss, targets = ids[..., 0] % 2, "cross-entropy", ["query", "value"]
        options = {"lora_on": targets}
    module.save_pretrained("source")
    graphshard.export("source", "in.onnx")
    inputs = [each.name for each in onnx.load("in.onnx").graph.input]
    sides = {"attention_mask": np.ones_like(ids[0]), "token_type_ids": 0 * ids[0]}
    sides = {name: array for name, array in sides.items() if name in inputs}
    batches = [{"input_ids": x, "labels": y, **sides} for x, y in zip(ids, labels, strict=True)]
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets, init_lora_weights=False)
    (module := peft.get_peft_model(module, config)).save_pretrained("start")
    options |= {"mesh": "tp=2", "lora": 4, "lora_alpha": 12, "lora_from": "start", "lr": 0.01}
    with graphshard.Trainer("in.onnx", **options) as trainer:
        found = curve([vars(trainer.step(batch)) for batch in batches])
        trainer.save("out.onnx")
    assert not trainer.fallbacks
    module, expected = train_in_torch(module, batches, loss=loss, lr=0.01)
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    assert_agrees("out.onnx", module, batches[0])
