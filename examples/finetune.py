"""Fine-tune distilgpt2 on a text file, on two ranks, and write with it in stock onnxruntime.

    pip install '.[torch]'
    python examples/finetune.py book.txt tuned.onnx --prompt "It was"

The last tenth of the text is held out. Try `--mesh tp=2` or `--mesh fsdp=2` too.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from transformers import AutoTokenizer

import graphshard

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("tuned", help="the ONNX model to write")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--mesh", default="dp=2")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--length", type=int, default=64, help="tokens in a row")
parser.add_argument("--prompt", default="The")
options = parser.parse_args()


def batch_of(ids):
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}


try:
    text = options.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeError) as error:
    parser.error(f"cannot read {options.text}: {error}")
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = np.array(tokenizer.encode(text, verbose=False))
rows = tokens[: len(tokens) // options.length * options.length].reshape(-1, options.length)
if len(rows) < 2:
    parser.error(f"{options.text} has {len(tokens)} tokens: it needs {2 * options.length}")
seen, unseen = np.split(rows, [len(rows) * 9 // 10])
held_out = [batch_of(unseen[at : at + 8]) for at in range(0, min(len(unseen), 32), 8)]

with tempfile.TemporaryDirectory() as folder:
    exported = graphshard.export(options.model, Path(folder, "model.onnx"), training=True)
    with graphshard.Trainer(
        exported.path, mesh=options.mesh, loss="causal-lm", lr=1e-4, clip_norm=1.0
    ) as trainer:
        print(f"held-out loss before: {trainer.evaluate(held_out):.3f}")
        random = np.random.default_rng(0)
        for _ in range(options.steps):
            step = trainer.step(batch_of(random.choice(seen, options.batch_size)))
            print(f"step {step.step}: loss {step.loss:.3f}", flush=True)
        print(f"held-out loss after: {trainer.evaluate(held_out):.3f}")
        trainer.save(options.tuned)

# The result is an ordinary model: nothing below needs graphshard.
session = onnxruntime.InferenceSession(options.tuned)
ids = np.array([tokenizer.encode(options.prompt)])
for _ in range(20):
    (logits,) = session.run(["logits"], {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    ids = np.append(ids, logits[:, -1:].argmax(-1), axis=1)
print(tokenizer.decode(ids[0]))
