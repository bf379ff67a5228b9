"""Models with fused ops or a KV cache train as they are published, and as transformers would."""

import numpy as np
import onnx
import pytest
import torch

import graphshard
from graphshard.errors import InputError
from graphshard.training.data.batches import Batches
from tests.harness import assert_same, make_model, run_stock
from tests.training.fused_toys import llama, save_fused
from tests.training.reference import train_in_torch
from tests.training.test_programs import compiled, kinds, share, task_for

SGD = {"loss": "causal-lm", "optimizer": "sgd", "lr": 0.02}
IDS = np.random.default_rng(0).integers(40, size=(3, 7))
MASK = (np.arange(7) < np.array([[7], [2], [5]])).astype(np.int64)
PADDED = {"input_ids": IDS, "attention_mask": MASK, "labels": np.where(MASK, IDS, -100)}


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return save_fused(llama(), tmp_path_factory.mktemp("fused") / "model.onnx")


def assert_follows(source, module, batches, target=None, **options):
    """Returns `module`, trained."""
    module, expected = train_in_torch(module, batches, **SGD)
    with graphshard.Trainer(source, **SGD, **options) as trainer:
        steps = [trainer.step(batch) for batch in batches]
        if target:
            trainer.save(target)
    np.testing.assert_allclose([(step.loss, step.grad_norm) for step in steps], expected, rtol=1e-3)
    return module


def first_step(path, ids):
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    for value in onnx.load(path, load_external_data=False).graph.input[2:]:
        heads = value.type.tensor_type.shape.dim[1].dim_value
        feed[value.name] = np.zeros((len(ids), heads, 0, 16 if heads == 2 else 64), np.float32)
    return run_stock(path, feed)


def assert_same_logits(path, module, ids):
    with torch.no_grad():
        expected = module(torch.tensor(ids)).logits.numpy()
    found = first_step(path, ids)["logits"]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * np.abs(expected).max())


def test_a_fused_decoder_trains_by_head_with_no_pasts_and_keeps_its_form(fused, tmp_path):
    batches = [PADDED, PADDED | {"labels": IDS}, {"input_ids": IDS[:1], "labels": IDS[:1]}]
    module = assert_follows(fused, llama(), batches, tmp_path / "out.onnx", mesh="tp=2")
    before, after = (onnx.load(path).graph for path in (fused, tmp_path / "out.onnx"))
    assert (after.input, after.output) == (before.input, before.output)
    assert [node.op_type for node in after.node] == [node.op_type for node in before.node]
    assert_same_logits(tmp_path / "out.onnx", module, IDS)


def test_a_cache_of_the_size_of_its_window_trains_and_predicts(tmp_path):
    source = save_fused(llama(window=4), tmp_path / "model.onnx", window=4)
    module, expected = train_in_torch(llama(window=4), [PADDED], **SGD)
    with graphshard.Trainer(source, mesh="dp=1", **SGD) as trainer:
        step = trainer.step(PADDED)
        np.testing.assert_allclose([(step.loss, step.grad_norm)], expected, rtol=1e-3)
        with pytest.raises(InputError, match="with no pasts"):
            trainer.predict(PADDED | {"past_key_values.0.key": np.ones((3, 2, 4, 16))})
        with pytest.raises(InputError, match="pad on the right"):
            trainer.predict(PADDED | {"attention_mask": MASK[:, ::-1]})
        with pytest.raises(InputError, match="rotary angles for only 32"):
            trainer.predict({"input_ids": np.tile(IDS, 5)})
        found = trainer.predict(PADDED)["logits"][MASK == 1]
    logits = module(torch.tensor(IDS)).logits.detach().numpy()[MASK == 1]
    np.testing.assert_allclose(found, logits, rtol=0, atol=1e-3 * np.abs(logits).max())


@pytest.mark.parametrize("freeze", [[], ["wqkv*"]])
def test_tp_only_sums_and_each_rank_attends_with_its_own_heads(fused, freeze):
    program = compiled(fused, "tp=2", freeze=freeze).compiled
    # Each layer has two sums forward and two backward, the tied table two, and the loss three.
    assert kinds(program.shipped) == {"AllReduce": 2 * 4 + 2 + 3}
    nodes = onnx.load_from_string(program.shipped.model.tobytes()).graph.node
    for node in [*nodes, *(n for outer in nodes for a in outer.attribute for n in a.g.node)]:
        if node.op_type == "GroupQueryAttention":
            heads = next(each.i for each in node.attribute if each.name == "num_heads")
            assert (heads, len(node.output), node.input[3:5]) == (2, 1, ["", ""])
            break
    else:
        pytest.fail("the forward pass has lost its fused kernel")
    if freeze:
        assert {share(w.spec) for name, w in program.weights.items() if "wqkv" in name} == {0.5}


def test_angles_stay_frozen_even_if_they_are_scaled(fused, tmp_path):
    model = onnx.load(fused)
    for table in (each for each in model.graph.initializer if each.name in ("cos", "sin")):
        table.raw_data = (np.frombuffer(table.raw_data, np.float32) * 1.2).tobytes()
    onnx.save(model, tmp_path / "scaled.onnx")
    assert {w.name for w in task_for(tmp_path / "scaled.onnx").weights if w.frozen} == {
        "cos",
        "sin",
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mask": MASK[:, ::-1]}, "pad on the right"),
        ({"attention_mask": MASK * (np.arange(7) != 1)}, "pad on the right"),
        ({"attention_mask": MASK * [[1], [0], [1]]}, "a row of zeros"),
        ({"past_key_values.0.key": np.ones((3, 2, 1, 16))}, "starts with an empty cache"),
        ({"labels": IDS}, "sliding window"),
    ],
)
def test_a_batch_that_the_kernel_would_misread_is_refused(tmp_path, change, message):
    batches = Batches(task_for(save_fused(llama(), tmp_path / "model.onnx", window=4)))
    assert len(batches.parts(PADDED | {"past_key_values.0.key": np.ones((3, 2, 0, 16))})) == 1
    with pytest.raises(InputError, match=message):
        batches.parts(PADDED | change)


def test_an_encoder_that_counts_its_mask_takes_no_padding_on_the_left(tmp_path):
    text = """g (int32[n,m] input_ids, int32[n,m] attention_mask, float[40,4] words,
        float[9,4] places, float[4] gain, float[4,12] w, float[12] bias) => (float[n,m,4] y) {
        x, lengths = com.microsoft.EmbedLayerNormalization
            (input_ids, , words, places, , gain, gain, attention_mask)
        y = com.microsoft.Attention <num_heads = 2> (x, w, bias, lengths)
    }"""
    model, _ = make_model(text, "words places gain w bias", sizes={"n": 1, "m": 1})
    onnx.save(model, tmp_path / "model.onnx")
    batches = Batches(task_for(tmp_path / "model.onnx"))
    batch = PADDED | {"labels": IDS % 4}
    assert len(batches.parts(batch)) == 1
    with pytest.raises(InputError, match="Attention knows only each row's length"):
        batches.parts(batch | {"attention_mask": MASK[:, ::-1]})


def test_layers_that_onnxruntime_has_fused_with_their_activations(tmp_path):
    text = """g (float[n,2,4,4] x, float[3,2,3,3] w, float[3] shift, float[3,3,1,1] mix,
        float[5,48] head, float[5] bias) => (float[n,5] y) {
        a = com.microsoft.FusedConv <activation = "Clip", activation_params = [-1.0, 2.0],
            pads = [1, 1, 1, 1]> (x, w, shift)
        c = com.microsoft.FusedConv <activation = "HardSigmoid", activation_params = [0.1, 0.4]>
            (a, mix, shift, a)
        flat = Flatten (c)
        y = com.microsoft.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3, transB = 1>
            (flat, head, bias)
    }"""
    model, feed = make_model(text, "w shift mix head bias", sizes={"n": 3})
    onnx.save(model, tmp_path / "model.onnx")
    arrays = map(onnx.numpy_helper.to_array, model.graph.initializer)
    w, shift, mix, head, bias = leaves = [torch.tensor(a, requires_grad=True) for a in arrays]
    a = torch.conv2d(torch.tensor(feed["x"]), w, shift, padding=1).clamp(-1, 2)
    c = (0.1 * (torch.conv2d(a, mix, shift) + a) + 0.4).clamp(0, 1)
    y = torch.nn.functional.leaky_relu(c.flatten(1) @ head.T + bias, 0.3)
    assert_same(run_stock(model, feed), {"y": y.detach().numpy()})
    gradients = torch.autograd.grad(y.square().mean(), leaves)
    with graphshard.Trainer(tmp_path / "model.onnx", mesh="dp=1", loss="mse") as trainer:
        step = trainer.step(feed | {"labels": np.zeros((3, 5))})
    expected = y.square().mean().item(), torch.cat([g.flatten() for g in gradients]).norm().item()
    assert (step.loss, step.grad_norm) == pytest.approx(expected, rel=1e-4)


def merge(path):
    """Put the model in both branches of an If, as optimum merges a decoder with its first step."""
    model = onnx.load(path)
    graph, branches = model.graph, {}
    outer = {"", *(value.name for value in (*graph.input, *graph.initializer))}
    for side in "then_branch", "else_branch":
        branch = branches[side] = onnx.helper.make_graph(graph.node, side, [], graph.output)
        for node in branch.node:
            node.name = side + node.name
            for names in node.input, node.output:
                names[:] = [name if name in outer else side + name for name in names]
        for value in branch.output:
            value.name = side + value.name
    results = [value.name for value in graph.output]
    del graph.node[:], graph.value_info[:]
    graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], results, **branches))
    graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", 9, [1]))
    onnx.save(model, path)
    return path


def test_a_merged_decoder_trains_by_its_first_step(tmp_path):
    source = merge(save_fused(llama(), tmp_path / "model.onnx"))
    assert_follows(source, llama(), [PADDED, PADDED], mesh="dp=1")


@pytest.mark.full
def test_an_exported_cache_trains_with_any_mask(tmp_path):
    llama().save_pretrained(tmp_path / "llama")
    source = graphshard.export(tmp_path / "llama", tmp_path / "model.onnx", kv_cache=True).path
    holes = MASK * (np.arange(7) != 1)
    batches = [PADDED | {"attention_mask": holes}, {"input_ids": IDS, "labels": IDS}]
    assert_follows(source, llama(), batches, mesh="tp=2")
