"""examples/finetune.py on real distilgpt2."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.harness import run_stock

EXAMPLE = Path(__file__).parents[2] / "examples/finetune.py"
ANIMALS = ["fox", "owl", "hare", "wolf", "crow", "mole", "toad", "deer"]


@pytest.mark.full
def test_held_out_loss_falls_and_stock_onnxruntime_agrees(tmp_path):
    from transformers import AutoTokenizer

    pairs = np.random.default_rng(0).choice(ANIMALS, (60, 2))
    text = "".join(f"Log: the {a} lent nine teaspoons to the {b}.\n" for a, b in pairs)
    (tmp_path / "log.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    files = [tmp_path / "log.txt", tmp_path / "tuned.onnx"]
    done = subprocess.run(
        [sys.executable, EXAMPLE, *files, "--steps=6", "--length=32"],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"held-out loss \w+: ([\d.]+)", done.stdout))
    assert after < 0.7 * before

    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2").encode(text)
    rows = np.reshape(tokens[: len(tokens) // 32 * 32], (-1, 32))
    ids = rows[len(rows) * 9 // 10 :]
    logits = run_stock(files[1], {"input_ids": ids, "attention_mask": np.ones_like(ids)})["logits"]
    chosen = np.take_along_axis(logits[:, :-1], ids[:, 1:, None], -1)[..., 0]
    loss = np.mean(np.logaddexp.reduce(logits[:, :-1].astype(float), -1) - chosen)
    assert loss == pytest.approx(after, abs=2e-3)
