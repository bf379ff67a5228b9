"""Small tokenizers and models that take text, and the batches that a file gives them."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import transformers

from graphshard.training.loop_settings import LoopSettings
from graphshard.training.preparation import Preparation
from graphshard.training.sources import Sources
from tests.training.toys import save

WORDS = (
    "the quick brown fox jumps over the lazy dog and then wakes up: user assistant naïve café ☕"
)
VOCABULARY, POSITIONS, CLASSES = 320, 256, 3
CONTROLS = ["</s>", "<s>", "<|start|>", "<|end|>"]
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '\\n' }}"
    "{% if m.role == 'assistant' %}«{{ m.content }}<|end|>»{% else %}{{ m.content }}<|end|>{% endif %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)


def tagged(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def untagged(template):
    return template.replace("«", "").replace("»", "")


def write_decoder(folder, template=CHATML):
    """It scores the next token from a token and its position. Its tokenizer adds <s>."""
    folder.mkdir(exist_ok=True)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([WORDS], VOCABULARY, 1, False, CONTROLS)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", "<s> $A $B:1", [("<s>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "</s>", "bos_token": "<s>", "pad_token": "</s>"}
    write(
        folder / "tokenizer_config.json",
        config | {"chat_template": template and untagged(template)},
    )
    text = f"""g (int64[b, s] input_ids, int64[b, s] attention_mask, int64[b, s] position_ids)
        => (float[b, s, {VOCABULARY}] scores) <int64[1] last = {{2}}> {{
        x = Gather (table, input_ids)  p = Gather (places, position_ids)  h = Add (x, p)
        m = Cast <to = 1> (attention_mask)  rows = Unsqueeze (m, last)  kept = Mul (h, rows)
        scores = MatMul (kept, head)
    }}"""
    shapes = {"table": (VOCABULARY, 8), "places": (POSITIONS, 8), "head": (8, VOCABULARY)}
    return save(folder / "model.onnx", text, weights(shapes))


def write_classifier(folder, outputs=CLASSES, name="logits"):
    """It sums what the mask leaves. Its tokenizer.json pads and truncates, as MiniLM's does."""
    folder.mkdir(exist_ok=True)
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(WORDS.split())]
    tokenizer = tokenizers.BertWordPieceTokenizer({word: at for at, word in enumerate(words)})
    tokenizer.enable_padding(length=9, pad_id=1)
    tokenizer.enable_truncation(5)
    tokenizer.save(str(folder / "tokenizer.json"))
    write(folder / "tokenizer_config.json", {"pad_token": "[PAD]"})
    write(folder / "config.json", {"label2id": {"bad": 0, "good": 2}})
    text = f"""g (int64[b, s] input_ids, int64[b, s] attention_mask, int64[b, s] token_type_ids)
        => (float[b, {outputs}] {name}) <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}> {{
        length = Shape <start = 1> (input_ids)  p = Slice (places, zero, length)
        x = Gather (table, input_ids)  t = Gather (types, token_type_ids)  xt = Add (x, t)  h = Add (xt, p)
        m = Cast <to = 1> (attention_mask)  rows = Unsqueeze (m, two)  kept = Mul (h, rows)
        pooled = ReduceSum <keepdims = 0> (kept, one)  {name} = MatMul (pooled, head)
    }}"""
    shapes = {"table": (len(words), 8), "types": (2, 8), "places": (40, 8), "head": (8, outputs)}
    return save(folder / "model.onnx", text, weights(shapes))


def weights(shapes):
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()}


def reference(model):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model.parent)
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def write(path, *rows):
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def read(model, file, max_length=None, **options):
    """All rows of `file` as one batch, the loss, and the warnings about the file."""
    sources = Sources(model, [file], LoopSettings(max_length=max_length), options, resumes=False)
    prepared = Preparation(model, None, mesh="dp=1", **sources.options)
    ((_, rows),) = sources.contents(prepared)
    batch = {name: array.tolist() for name, array in rows.take(range(len(rows))).items()}
    return batch, prepared.task.loss, prepared.warnings
