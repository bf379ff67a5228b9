"""`Trainer.predict` gives what stock onnxruntime does on the saved model."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphshard
from graphshard import InputError
from graphshard.training import sharded_engine
from tests.training.toys import Convolutional, Decoder, save

RANDOM = np.random.default_rng(0)
# A cache, an output that the loss does not read, and a weight that is an output.
CACHED = """cached (int64[batch, seq] input_ids, float[batch, 1, past, 32] past_key) => (
    float[batch, seq, 23] logits, float[batch, 1, total, 32] present_key,
    float[batch, seq, 32] aside, float[23, 32] table
) <int64[1] one = {1}> {
    x = Gather (table, input_ids)  k = MatMul (x, wk)  new = Unsqueeze (k, one)
    present_key = Concat <axis = 2> (past_key, new)  keys = Squeeze (present_key, one)
    turned = Transpose <perm = [0, 2, 1]> (keys)  s = MatMul (x, turned)  p = Softmax (s)
    h = MatMul (p, keys)  y = MatMul (h, head)  logits = Add (y, bias)  aside = MatMul (h, unread)
}"""
PACKED = """packed (
    int64[batch, seq] input_ids, int64[batch, total] attention_mask,
    float[batch, 2, past, width] past_key, float[batch, 2, past, width] past_value
) => (
    float[batch, seq, 23] logits,
    float[batch, 2, total, width] present_key, float[batch, 2, total, width] present_value
) <int64[1] axes = {1}, int64 one = {1}> {
    counts = ReduceSum <keepdims = 0> (attention_mask, axes)  ends = Sub (counts, one)
    lengths = Cast <to = 6> (ends)  shape = Shape (attention_mask)  size = Gather (shape, one)
    all = Cast <to = 6> (size)  x = Gather (table, input_ids)  q = MatMul (x, qkv)
    h, present_key, present_value = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2> (q, "", "", past_key, past_value, lengths, all)
    logits = MatMul (h, head)
}"""
OWN_LOSS = """own (float[batch, 32] x, int64[batch] labels) => (float loss, float[batch, 23] logits) {
    logits = MatMul (x, head)  loss = SoftmaxCrossEntropyLoss (logits, labels)
}"""


def weights(**shapes):
    return {name: RANDOM.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()}


def assert_as_stock(trainer, batch, unsaid=()):
    found = trainer.predict(batch)
    trainer.save("out.onnx")
    session = ort.InferenceSession("out.onnx")
    feeds = {each.name: {**batch, **dict(unsaid)}[each.name] for each in session.get_inputs()}
    assert list(found) == [each.name for each in session.get_outputs()]
    for output, expected in zip(found.values(), session.run(None, feeds), strict=True):
        np.testing.assert_allclose(output, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.fixture
def sent(monkeypatch):
    """The keys of the weights that went to the ranks for `predict` alone."""
    keys, messages = [], sharded_engine._messages

    def note(held):
        keys.extend(key for key in held if key.startswith("prediction:"))
        return messages(held)

    monkeypatch.setattr(sharded_engine, "_messages", note)
    return keys


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": "tp=2", "amp": True, "lora": 2},
        pytest.param({"mesh": "fsdp=2,pp=2"}, marks=pytest.mark.full),
    ],
)
def test_it_follows_the_steps_without_dropout_or_a_second_copy(options, folder, sent):
    source = Decoder(dropout=0.2).export("in.onnx")
    with graphshard.Trainer(source, loss="causal-lm", lr=0.05, **options) as trainer:
        for rows in 3, 1:
            assert_as_stock(trainer, {"ids": Decoder.data(rows, length=rows + 4)["ids"]})
            trainer.step(Decoder.data(4))
        for batch, message in [
            ({"labels": [[1]]}, "lacks 'ids'"),
            ({"ids": [1, 2]}, r"has shape \[2\]"),
            ({"ids": [[1, 99]]}, "out of range"),
            ({"ids": np.zeros((0, 3), int)}, "no rows"),
            ([[1]], "give a dict"),
        ]:
            with pytest.raises(InputError, match=message):
                trainer.predict(batch)
        assert_as_stock(trainer, Decoder.data(2))
    assert sent == []


@pytest.mark.parametrize("mesh", ["dp=1", pytest.param("pp=2", marks=pytest.mark.full)])
def test_it_gives_all_outputs_with_or_without_pasts(mesh, folder, sent):
    stored = weights(table=(23, 32), wk=(32, 32), head=(32, 23), bias=23, unread=(32, 32))
    ids = Decoder.data(3)["ids"]
    with graphshard.Trainer(save("in.onnx", CACHED, stored), mesh=mesh, lr=0.05) as trainer:
        trainer.step({"input_ids": ids, "labels": ids})
        assert_as_stock(trainer, {"input_ids": ids}, {"past_key": np.zeros((3, 1, 0, 32), "f")})
        past = trainer.predict({"input_ids": ids.tolist()})["present_key"]
        assert_as_stock(trainer, {"input_ids": ids[:, :1], "past_key": past})
    assert sent == ["prediction:unread"]


@pytest.mark.full
def test_it_shares_the_pieces_of_a_packed_weight(folder, sent):
    """The file names a head's size, as onnxruntime-genai's builder does."""
    model = onnx.load(
        save("in.onnx", PACKED, weights(table=(23, 32), qkv=(32, 128), head=(64, 23)))
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, "in.onnx")
    ids, past = Decoder.data(2)["ids"], np.zeros((2, 2, 0, 16), "f")
    with graphshard.Trainer("in.onnx", mesh="tp=2", freeze="qkv", lr=0.05) as trainer:
        trainer.step({"input_ids": ids, "labels": ids})
        unsaid = {"attention_mask": np.ones_like(ids), "past_key": past, "past_value": past}
        assert_as_stock(trainer, {"input_ids": ids}, unsaid)
    assert sent == []


def test_it_needs_no_labels_of_a_model_with_its_own_loss(folder):
    source, x = save("in.onnx", OWN_LOSS, weights(head=(32, 23))), weights(x=(4, 32))
    with graphshard.Trainer(source, loss="output:loss", lr=0.05) as trainer:
        trainer.step(x | {"labels": [1, 2, 3, 4]})
        assert_as_stock(trainer, x)


@pytest.mark.full
def test_it_uses_the_running_statistics(folder):
    with graphshard.Trainer(Convolutional().export("in.onnx"), mesh="dp=2") as trainer:
        trainer.step(Convolutional.data(4))
        assert_as_stock(trainer, Convolutional.data(3, seed=1))
