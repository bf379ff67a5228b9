"""lm-eval, guidellm and sentence-transformers, which live in `.venv-clients`."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.serving.running import served
from tests.serving.tiny import CONTEXT, TEXT, write_json

BIN = Path(__file__).parents[2] / ".venv-clients/bin"
pytestmark = [pytest.mark.full, pytest.mark.skipif(not BIN.exists(), reason="no .venv-clients")]

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
EVALUATE = """
import json, sys
import lm_eval, lm_eval.tasks

folder, url, context = sys.argv[1:]
manager = lm_eval.tasks.TaskManager(include_path="tasks", include_defaults=False)
models = {
    "hf": {"pretrained": folder, "device": "cpu", "dtype": "float32"},
    "local-completions": {"model": folder, "base_url": url, "max_length": int(context)},
}
found = {}
for model, arguments in models.items():
    result = lm_eval.simple_evaluate(
        model, arguments, ["choose", "write"], batch_size=4, task_manager=manager, bootstrap_iters=0
    )
    found[model] = {
        "accuracy": result["results"]["choose"]["acc,none"],
        **{task: [row["filtered_resps"] for row in rows] for task, rows in result["samples"].items()},
    }
json.dump(found, open("scores.json", "w"))
"""


def run(folder, program, *arguments, environment=OFFLINE):
    own = {"HF_DATASETS_CACHE": str(folder / "datasets"), **environment}
    done = subprocess.run(
        [BIN / program, *map(str, arguments)],
        cwd=folder,
        env=os.environ | own,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_lm_eval_scores_as_it_does_with_transformers(server, llama, tmp_path):
    words = TEXT.split()
    rows = [{"text": " ".join(words[:n]), "choices": words[n : n + 4]} for n in range(2, 14)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "doc_to_text": "text",
    }
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "text",
            "generation_kwargs": {"until": ["e"], "max_gen_toks": 8, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        write_json(tmp_path / f"tasks/{name}.yaml", {"task": name} | data | task)
    run(tmp_path, "python", "-c", EVALUATE, llama, f"{server.url}/v1/completions", CONTEXT)
    stock, ours = json.loads((tmp_path / "scores.json").read_text()).values()
    assert np.shape(ours["choose"]) == (12, 4, 2)  # a log-likelihood, and whether it is greedy
    np.testing.assert_allclose(ours["choose"], stock["choose"], atol=1e-4)
    assert (ours["accuracy"], ours["write"]) == (stock["accuracy"], stock["write"])


def test_guidellm_gets_the_lengths_that_it_asks_for(server, llama, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={server.url}",
        "--profile": "kind=concurrent,streams=4",
        "--constraint": "kind=max_requests,count=12",
        "--data": "kind=synthetic_text,prompt_tokens=20,output_tokens=30",
        "--tokenizer": f"kind=huggingface_auto,model={llama}",
        "--output": "kind=json,path=report.json",
    }
    run(tmp_path, "guidellm", "run", *(word for pair in options.items() for word in pair))
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [each["output_tokens"] for each in requests["successful"]] == [30] * 12
    assert all(each["time_to_first_token_ms"] > 0 for each in requests["successful"])


def test_minilm_embeds_as_in_sentence_transformers(corpus, tmp_path):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [TEXT, "Short.", " ".join([TEXT] * 9)]
    script = (
        "import sys, numpy, sentence_transformers as st;"
        "numpy.save('stock', st.SentenceTransformer(sys.argv[1]).encode(sys.argv[2:]))"
    )
    run(tmp_path, "python", "-c", script, name, *texts, environment={})
    with served(corpus("minilm") / "model.onnx", name, tmp_path, "--mesh", "tp=2") as server:
        answer = server.client.embeddings.create(model=name, input=texts)
    assert answer.model == name
    found = [each.embedding for each in answer.data]
    np.testing.assert_allclose(found, np.load(tmp_path / "stock.npy"), atol=1e-5)
