"""Embeddings through the `openai` package, against onnxruntime on each text alone."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
import safetensors.numpy
import tokenizers

import graphshard
from graphshard.serving.encoder import EncoderBatcher
from graphshard.serving.pooling import SentenceModules
from graphshard.tokenizing.files import ModelFiles
from tests.serving import tiny
from tests.serving.running import COMPLETIONS, EMBEDDINGS, served

TEXTS = [tiny.TEXT[:length] for length in (40, 2, 33, 60, 9, 41, 1)]
TOKENS = np.float32([[3, 0], [1, 8], [2, 4], [6, 0]])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    tiny.write_encoder(folder := tmp_path_factory.mktemp("encoder"))
    return folder


@pytest.fixture(scope="module")
def server(encoder):
    with served(encoder / "model.onnx", encoder, encoder, "--mesh", "dp=2") as running:
        yield running


def test_each_text_gets_the_vector_that_it_has_alone(server, encoder):
    tokenizer = tokenizers.Tokenizer.from_file(str(encoder / "tokenizer.json"))
    stock = ort.InferenceSession(encoder / "model.onnx")
    rows, expected = [tokenizer.encode(text).ids for text in TEXTS], []
    for ids in rows:
        (hidden,) = stock.run(None, {"input_ids": [ids], "attention_mask": [[1] * len(ids)]})
        expected.append(hidden[0].mean(0) / np.linalg.norm(hidden[0].mean(0)))

    def embed(texts, **fields):
        answer = server.client.embeddings.create(model="any", input=texts, **fields)
        return [each.embedding for each in answer.data], answer.usage.prompt_tokens

    with ThreadPoolExecutor(len(TEXTS)) as pool:
        apart = [vectors[0] for vectors, _ in pool.map(embed, TEXTS)]
    np.testing.assert_allclose(apart, expected, atol=1e-5)
    for vectors, tokens in embed(TEXTS), embed(rows, encoding_format="float", dimensions=8):
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
        assert tokens == sum(map(len, rows))


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (EMBEDDINGS, {"input": "a", "dimensions": 4}, "dimensions"),
        (EMBEDDINGS, {"input": ["a", "x" * 65]}, "`input[1]` has 65 tokens"),
        (EMBEDDINGS, {"input": ["a", ""]}, "`input[1]` is empty"),
        (EMBEDDINGS, {"input": [5, -1]}, "token id"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "2048"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (COMPLETIONS, {"prompt": "a"}, EMBEDDINGS),
    ],
)
def test_refusals(server, path, body, named):
    status, answer = server.ask(path, body)
    assert status == 400 and named in answer["error"]["message"]


def test_waiting_texts_share_a_run_and_a_bad_one_fails_alone(encoder, tmp_path):
    path = graphshard.rewrite(encoder / "model.onnx", tmp_path / "out.onnx", mesh="dp=1").path
    with graphshard.Session(path) as session:
        batcher = EncoderBatcher(session, "last_hidden_state", lambda tokens: tokens[0], 8)
        for tokens in [1, 2], [3] * 60, [4, 5, 6], [7], [8, 9999]:
            batcher.add(tokens)
        batcher.cancel(3)
        assert {each.id: bool(each.error) for each in batcher.step()} == {0: 0, 2: 0, 4: 1}
        assert [each.id for each in batcher.step()] == [1]
        assert batcher.step() == []


@pytest.mark.parametrize(
    ("config", "flag", "expected"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, None, [3, 0]),
        ({"pooling_mode_max_tokens": True}, None, [6, 8, 3, 3]),
        ({"pooling_mode": ["lasttoken", "mean_sqrt_len_tokens"]}, None, [6, 0, 6, 6]),
        ({"pooling_mode": "weightedmean"}, None, [3.5, 2.8]),
        ({"pooling_mode": "mean"}, "first", [3, 0]),
    ],
)
def test_pooling_modes(tmp_path, config, flag, expected):
    tiny.write_modules(tmp_path, Pooling=config)
    assert SentenceModules(ModelFiles(tmp_path), flag).embed(TOKENS) == pytest.approx(expected)


def test_modules_after_the_pooling_are_followed_or_refused(tmp_path):
    files, mean = ModelFiles(tmp_path), {"pooling_mode": "mean"}
    with pytest.raises(graphshard.InputError, match="--pooling"):
        SentenceModules(files, None)
    dense = {"activation_function": "torch.nn.modules.linear.Identity"}
    tiny.write_modules(tmp_path, Pooling=mean, Dense=dense, Normalize=None)
    with pytest.raises(graphshard.InputError, match=r"model\.safetensors is missing"):
        SentenceModules(files, None)
    weights = {"linear.weight": np.float32([[1, 0], [2, -1]]), "linear.bias": np.float32([0, 1])}
    safetensors.numpy.save_file(weights, tmp_path / "Dense/model.safetensors")
    assert SentenceModules(files, None).embed(TOKENS) == pytest.approx([0.6, 0.8])
    tiny.write_modules(tmp_path, Pooling=mean, LSTM=None)
    with pytest.raises(graphshard.InputError, match="LSTM is not supported"):
        SentenceModules(files, None)


def test_a_pooled_output_is_only_normalized(tmp_path):
    tiny.write_modules(tmp_path, Pooling={"pooling_mode": "max"}, Dense={}, Normalize=None)
    modules = SentenceModules(ModelFiles(tmp_path), None, is_pooled=True)
    assert modules.embed(np.float32([3, 4])) == pytest.approx([0.6, 0.8])


@pytest.mark.full
def test_an_embedding_that_was_trained_on_pairs_is_served(encoder, tmp_path):
    data, trained = tmp_path / "pairs.jsonl", tmp_path / "trained.onnx"
    rows = [json.dumps({"anchor": text, "positive": text[::-1]}) for text in TEXTS]
    data.write_text("\n".join(rows))
    options = {"pooling": "first", "loss": "contrastive", "mesh": "dp=1", "lr": 0.1}
    graphshard.train(encoder / "model.onnx", trained, data=data, tokenizer=encoder, **options)
    ids = tokenizers.Tokenizer.from_file(str(encoder / "tokenizer.json")).encode(TEXTS[0]).ids
    feed = {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}
    (hidden,) = ort.InferenceSession(trained).run(["last_hidden_state"], feed)
    with served(trained, encoder, tmp_path, "--mesh", "dp=1") as server:
        (found,) = server.client.embeddings.create(model="any", input=TEXTS[0]).data
    assert found.embedding == pytest.approx(hidden[0, 0] / np.linalg.norm(hidden[0, 0]), abs=1e-5)
