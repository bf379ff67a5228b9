import shutil
import subprocess
import sys

import pytest


@pytest.mark.full
@pytest.mark.parametrize(
    ("client", "model"),
    [
        ("fastembed", "minilm"),
        ("optimum_features", "minilm"),
        ("optimum_causal_lm", "distilgpt2_kv"),
    ],
)
def test_an_unmodified_client_gives_its_usual_outputs(
    client, model, corpus, pytestconfig, tmp_path
):
    root = pytestconfig.rootpath
    python = root / ".venv-optimum/bin/python" if "optimum" in client else sys.executable
    for file in corpus(model).glob("model.onnx*"):
        shutil.copy(file, tmp_path)
    subprocess.run([python, "-m", "tests.dropin.clients", client, tmp_path], cwd=root, check=True)
