"""Training from JSON Lines and Parquet. The tokens are held to those of transformers."""

import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pyarrow.parquet
import pytest
import torch

import graphshard
from graphshard import InputError
from graphshard.graph import recorded_task
from graphshard.training.text.records import MAX_CHARACTERS
from tests.training.texts import (
    POSITIONS,
    VOCABULARY,
    WORDS,
    read,
    reference,
    weights,
    write,
    write_classifier,
    write_decoder,
)
from tests.training.toys import save

TEXTS = ["the quick brown fox", "café\u2028☕ \x85 dog", "up and then over the lazy dog", "a fox"]
ROWS = [{"text": text} for text in TEXTS]
HELLO = [{"role": "user", "content": "fox"}, {"role": "assistant", "content": "the dog"}]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return write_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(autouse=True)
def _scratch(folder):
    pass


def encoded(model, *texts, **options):
    options = {"truncation": False, "return_token_type_ids": True} | options
    return dict(reference(model)(*texts, padding=True, **options))


def language_batch(model, texts):
    batch = encoded(model, texts, return_token_type_ids=False, return_tensors="np")
    batch["position_ids"] = np.indices(batch["input_ids"].shape)[1]
    return batch | {"labels": np.where(batch["attention_mask"], batch["input_ids"], -100)}


def parquet(path, rows, **options):
    table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
    pyarrow.parquet.write_table(table, path, **options)
    return path


def test_the_command_trains_a_decoder_on_its_next_tokens_without_torch(decoder):
    """The tokenizer is the one beside the model."""
    script = "import sys; sys.modules.update(torch=None, transformers=None); from graphshard.cli import main; main()"
    flags = "--data a.jsonl --eval-data b.parquet --mesh dp=2 --threads 1 --log log --lr 0.1"
    write("a.jsonl", *ROWS), parquet("b.parquet", ROWS[:3])
    command = [sys.executable, "-c", script, "train", decoder, "out.onnx", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    def loss(model, texts):
        batch = language_batch(decoder, texts)
        labels = torch.tensor(batch.pop("labels"))[:, 1:]
        scores = torch.tensor(ort.InferenceSession(model).run(None, batch)[0])[:, :-1]
        return pytest.approx(torch.nn.functional.cross_entropy(scores.mT, labels).item(), 1e-5)

    step = json.loads(Path("log").read_text())
    assert (step["loss"], step["eval_loss"]) == (loss(decoder, TEXTS), loss("out.onnx", TEXTS[:3]))


def test_a_run_is_shuffled_and_resumed_as_on_arrays(decoder):
    texts = [" ".join(WORDS.split()[at:]) for at in range(10)]
    options = {"batch_size": 4, "seed": 3, "lr": 0.1, "schedule": "linear", "epochs": 2}
    data = language_batch(decoder, texts)
    whole = graphshard.train(decoder, "whole.onnx", data=data, loss="causal-lm", **options)

    Path("model.onnx").write_bytes(decoder.read_bytes())
    rows, options = [{"text": text} for text in texts], options | {"tokenizer": decoder.parent}
    options |= {"checkpoint": "run", "watch": lambda run: run.steps == 2 and run.stop()}
    first = graphshard.train("model.onnx", "out.onnx", data=write("a.jsonl", *rows), **options)
    again = {"source": "model.onnx", "output": "out.onnx", "checkpoint": "run", "resume": True}
    for other in {"data": write("b.jsonl", *rows[::-1])}, {"data": "a.jsonl", "max_length": 5}:
        with pytest.raises(InputError, match="had other data"):
            graphshard.train(**again, **other)
    rest = graphshard.train(**again, data=parquet("a.parquet", rows, row_group_size=3))
    assert (first.steps, first.last_step, rest.steps) == (2, 6, 6)
    losses = [
        [line["loss"] for line in run] for run in (whole.history, first.history + rest.history)
    ]
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_the_planner_sees_the_longest_rows(decoder):
    file = write("a.jsonl", *ROWS, {"text": WORDS})
    training = graphshard.train(decoder, "out.onnx", data=file, ranks=1, batch_size=2)
    tokens = len(reference(decoder)(WORDS).input_ids)
    assert re.search(rf"\b2\b.*\b{tokens}\b", str(training.choice.plan.input_sizes))


CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "bom.jsonl": "\ufeff" + CLEAN,
    "joined.ndjson": CLEAN.replace("{", "\ufeff{"),
    "windows.JSONL": CLEAN.replace("\n", "\r\n"),
    "old mac.json": CLEAN.replace("\n", "\r"),
    "blank.jsonl": "\n" + CLEAN.replace("\n", " \n\t\n  ").rstrip(),
    "escaped.jsonl": "\n".join(map(json.dumps, ROWS)),
    "more.jsonl": CLEAN.replace('{"text"', '{"id": [1], "messages": null, "Text"'),
}


@pytest.mark.parametrize("name", [*SAVED, "table.PARQUET"])
def test_a_file_as_people_save_it(decoder, name):
    if name in SAVED:
        Path(name).write_bytes(SAVED[name].encode())
    else:
        parquet(name, [row | {"id": b"\xff", "label": None} for row in ROWS], row_group_size=3)
    wanted = {name: array.tolist() for name, array in language_batch(decoder, TEXTS).items()}
    assert read(decoder, name) == (wanted, "causal-lm", [])


def test_chats_in_parquet(decoder):
    rows = [{"messages": HELLO}, {"messages": [HELLO[0] | {"name": "a"}, HELLO[1]] * 2}]
    assert read(decoder, parquet("a.parquet", rows)) == read(decoder, write("a.jsonl", *rows))


def test_a_completion_is_learned_with_its_end(decoder):
    rows = [{"prompt": "the lazy", "completion": text} for text in (" dog", " fox</s>")]
    batch, *_ = read(decoder, write("a.jsonl", *rows))
    ids = reference(decoder)(["the lazy dog</s>", "the lazy fox</s>"]).input_ids
    assert batch["input_ids"] == ids
    prompt = len(reference(decoder)("the lazy").input_ids)
    assert batch["labels"] == [[-100] * prompt + row[prompt:] for row in ids]


def test_the_end_may_be_in_the_models_config_alone(folder):
    model = write_decoder(folder)
    write("tokenizer_config.json", {}), write("config.json", {"eos_token_id": [3, 0]})
    batch, *_ = read(model, write("a.jsonl", {"prompt": "the", "completion": ""}))
    assert batch["labels"] == [[-100, -100, 3]]


def test_a_decoder_is_not_trained_on_labels_of_whole_texts(decoder):
    _, loss, warnings = read(decoder, write("a.jsonl", ROWS[0] | {"label": 1}))
    assert loss == "causal-lm" and "1 row with labels that causal-lm does not read" in warnings[0]


def test_a_model_that_fills_masks_is_no_decoder(classifier, folder):
    text = "g (int64[b, s] input_ids) => (float[b, s, 40] logits) { logits = Gather (table, input_ids) }"
    model = save(folder / "model.onnx", text, weights({"table": (40, 40)}))
    (folder / "tokenizer.json").symlink_to(classifier.parent / "tokenizer.json")
    with pytest.raises(InputError, match="line 1: it has no 'label'"):
        read(model, write("a.jsonl", *ROWS))


@pytest.mark.parametrize(
    "names",
    ["text text_pair", "sentence1 sentence2", "premise hypothesis", "query positive", "texts", "text"],
)  # fmt: skip
def test_a_pair_is_one_sequence(classifier, names):
    pairs, names = list(zip(TEXTS, TEXTS[::-1], strict=True)), names.split()
    rows = [dict(zip(names, pair if names[1:] else [pair], strict=True)) for pair in pairs]
    labelled = (
        row | {"label": label} for row, label in zip(rows, [1, "good", "1", False], strict=True)
    )
    wanted = encoded(classifier, TEXTS, TEXTS[::-1]) | {"labels": [1, 2, 1, 0]}
    assert read(classifier, write("a.jsonl", *labelled)) == (wanted, "cross-entropy", [])


@pytest.mark.parametrize(
    ("loss", "outputs", "label"), [("mse", 1, 0.25), ("mse", 2, [3, 0.5]), ("bce", 3, [1, 0, 1])]
)
def test_labels_that_are_no_class(folder, loss, outputs, label):
    model = write_classifier(folder, outputs)
    batch, *_ = read(model, write("a.jsonl", *(row | {"labels": label} for row in ROWS)), loss=loss)
    assert batch == encoded(model, TEXTS) | {"labels": [label] * 4}


def test_a_contrastive_loss_gets_each_text_alone(folder):
    classifier = write_classifier(folder, name="sentence_embedding")
    a, b, c, d = TEXTS
    rows = [
        {"anchor": a, "positive": b, "negative": c},
        {"query": d, "positive": c, "negatives": [a], "label": 1},
        {"texts": [b, a, d]},
    ]
    batch, *_ = read(classifier, write("a.jsonl", *rows), loss="contrastive")
    wanted = encoded(classifier, [a, b, c, d, c, a, b, a, d], return_tensors="np")
    assert batch == {name: array.reshape(3, 3, -1).tolist() for name, array in wanted.items()}
    for row, cause in [
        ({"text": a}, "need a pair of texts"),
        ({"text": [a, b]}, "it has 2 texts, and the first row has 3"),
        (rows[0] | {"label": 0}, "its label is not 1"),
    ]:
        with pytest.raises(InputError, match=f"line 2: .*{cause}"):
            read(classifier, write("a.jsonl", rows[0], row), loss="contrastive")


def test_labels_of_whole_texts_need_pooling(decoder):
    file = write("a.jsonl", ROWS[0] | {"label": 1})
    with pytest.raises(InputError, match=r"line 1: .*add --pooling mean"):
        read(decoder, file, head=2)
    batch, loss, _ = read(decoder, file, pooling="mean", head=2)
    assert (batch["labels"], loss) == ([1], "cross-entropy")


def test_an_encoder_and_a_decoder_take_a_source_and_a_target(decoder, folder):
    text = f"""g (int64[b, s] input_ids, int64[b, t] decoder_input_ids) => (float[b, t, {VOCABULARY}] logits)
        <int64[1] one = {{1}}> {{
        x = Gather (table, input_ids)  source = ReduceMean (x, one)
        y = Gather (table, decoder_input_ids)  logits = Add (source, y)
    }}"""
    model = onnx.load(save("model.onnx", text, weights({"table": (VOCABULARY, VOCABULARY)})))
    onnx.helper.set_model_props(model, {recorded_task.DECODER_TOKENS: "0 0"})
    onnx.save(model, "model.onnx")
    (folder / "tokenizer.json").symlink_to(decoder.parent / "tokenizer.json")
    rows = [{"prompt": a, "completion": b} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)]
    batch, loss, warnings = read(folder / "model.onnx", write("a.jsonl", *rows))
    sources, targets = language_batch(decoder, TEXTS), language_batch(decoder, TEXTS[::-1])
    assert batch == {
        "input_ids": sources["input_ids"].tolist(),
        "labels": targets["labels"].tolist(),
    }
    assert loss == "cross-entropy" and "has no attention_mask" in warnings[0]


@pytest.mark.parametrize("limit", [8, 11])
def test_rows_are_cut_as_in_transformers(classifier, limit):
    words = WORDS.split()
    pairs = [[" ".join(words[:a]), " ".join(words[:b])] for a in (1, 3, 4, 7) for b in (1, 4, 7)]
    file = write("a.jsonl", *({"text": pair, "label": 0} for pair in pairs))
    batch, _, (warning,) = read(classifier, file, max_length=limit)
    wanted = encoded(classifier, pairs, truncation=True, max_length=limit)
    assert batch == wanted | {"labels": [0] * 12}
    lines = {
        8: "8 rows cut to --max-length 8: lines 3, 5, 6, 8, 9 and 3 more",
        11: "lines 6, 9, 11, 12",
    }
    assert lines[limit] in warning


def test_a_row_with_nothing_to_learn_is_named_and_left_out(decoder):
    late = [{"role": "user", "content": WORDS}, HELLO[1]]
    file = write("a.jsonl", {"messages": HELLO}, {"messages": late}, {"text": ""})
    batch, _, warnings = read(decoder, file, max_length=20)
    assert len(batch["labels"]) == 1
    assert warnings == [
        "a.jsonl: 1 row cut to --max-length 20: line 2",
        "a.jsonl: 2 rows left out, with nothing to learn: lines 2, 3",
    ]
    with pytest.raises(InputError, match=r"nothing to train on: .*lines 1, 2, 3"):
        read(decoder, file, max_length=3)


@pytest.mark.parametrize("max_length", [None, 1000])
def test_a_row_past_the_models_positions_is_refused(decoder, classifier, max_length):
    file = write("a.jsonl", ROWS[0] | {"label": 0}, {"text": "the" + " fox" * 300, "label": 0})
    for model, most in (decoder, POSITIONS), (classifier, 40):
        with pytest.raises(InputError, match=f"line 2: it has 30. tokens.* --max-length {most} "):
            read(model, file, max_length)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a", "label": 0', "not JSON at column 25"),
        ('["a", "b"]', "no object"),
        ('{"text": "caf\udce9"}', "not UTF-8"),
        ('{"text": "\\ud83d", "label": 0}', "half of a character"),
        ('{"body": "a", "label": 0}', "it has 'label', 'body', but needs 'text'"),
        ('{"text": "a", "anchor": "b", "positive": "c"}', "'text', and also 'anchor' with 'positive'"),
        ('{"text": "a", "completion": "b"}', "'text', which 'completion' does not go with"),
        ('{"text": "a", "negative": "b"}', "'text', which 'negative' does not go with"),
        ('{"text": "a", "text": "b"}', "'text' twice"),
        ('{"text": "a", "TEXT": "b"}', "'text' twice"),
        ('{"text": 7}', "holds 7, which is no text"),
        ('{"text": ["a", "b", "c"]}', "only --loss contrastive"),
        ('{"text": "a"}', "no 'label'"),
        ('{"text": "a", "label": 0, "labels": 0}', "both 'label' and 'labels'"),
        ('{"text": "a", "label": 3}', "holds 3, which is out of range"),
        ('{"text": "a", "label": 0.5}', "--loss mse"),
        ('{"text": "a", "label": NaN}', "holds nan"),
        ('{"text": "a", "label": "fine"}', "one of bad, good"),
        ('{"text": "a", "label": [0, 1, 1]}', "--loss bce"),
        ('{"messages": "a"}', "must be a list"),
        ('{"messages": [{"from": "human"}]}', "message 1 of 'messages' has no 'role': it has 'from'"),
        ('{"messages": [{"role": "user"}]}', "no text as its 'content'"),
        pytest.param('{"a": ' + "[" * 64 + "]" * 64 + "}", "more than 64 levels", id="deep"),
        pytest.param("[" * 500_000, "more than 64 levels", id="deeper"),
        pytest.param(" " * MAX_CHARACTERS + "{}", "over 16,777,216 characters", id="long"),
    ],
)  # fmt: skip
def test_a_bad_row_is_named_by_its_line(classifier, line, cause):
    good = '{"text": "a\u2028", "label": 0}\r\n\n'
    Path("a.jsonl").write_bytes(f"{good}{line}\n{good}{{".encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=f"^a.jsonl, line 3: .*{re.escape(cause)}"):
        read(classifier, "a.jsonl")


def test_what_is_refused_before_any_rank_starts(decoder, cli, monkeypatch):
    def refusal(flags, model=decoder):
        done = cli("train", model, "out.onnx", *flags.split())
        assert done.status == 2
        return " ".join(done.err.split())

    monkeypatch.setattr(graphshard.Trainer, "_start", None)
    write("a.jsonl", *ROWS), write("empty.jsonl"), write("b.jsonl", {"messages": HELLO[:1]})
    write("a.parquet", *ROWS), parquet("b.parquet", ROWS * 50 + [{"text": None}], row_group_size=7)
    np.savez("a.npz", **language_batch(decoder, TEXTS))
    Path("model.onnx").write_bytes(decoder.read_bytes())
    assert "b.jsonl, line 1: it has nothing to learn" in refusal(
        "--data a.jsonl --eval-data b.jsonl"
    )
    assert "b.parquet, row 201: " in refusal("--data b.parquet")
    assert "cannot read a.parquet as Parquet" in refusal("--data a.parquet")
    assert "empty.jsonl has no rows" in refusal("--data empty.jsonl")
    assert "cannot read none.jsonl" in refusal("--data none.jsonl")
    assert "--max-length is 0" in refusal("--data a.jsonl --max-length 0")
    assert "--max-length is for data in a .jsonl" in refusal("--data a.npz --max-length 9")
    assert "give --tokenizer" in refusal("--data a.jsonl", "model.onnx")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in refusal("--data b.parquet")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_no_output_replaces_a_file_of_the_tokenizer(decoder, name):
    with pytest.raises(InputError, match="same file as"):
        graphshard.train(decoder, "o.onnx", data=write("a.jsonl", *ROWS), log=decoder.parent / name)


def test_memory_does_not_grow_with_the_file(decoder, monkeypatch):
    def peak(rows):
        file = write("a.jsonl", *[{"text": WORDS * 8}] * rows)
        tracemalloc.start()
        try:
            with pytest.raises(EOFError):
                graphshard.train(decoder, "out.onnx", data=file)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def stop(*_):
        raise EOFError

    monkeypatch.setattr(graphshard.Trainer, "_start", stop)
    monkeypatch.setattr("graphshard.training.text.reader._CHUNK_ROWS", 16)
    peak(1)
    assert peak(500) - peak(100) < 400 * len(WORDS) * 2  # a quarter of what the file gains
