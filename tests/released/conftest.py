import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.released.samples import RELEASE, SHARDED, TRAINING
from tests.training.toys import Decoder


@pytest.fixture(scope="session")
def stored_by_release(tmp_path_factory, pytestconfig):
    """A folder of files that the released code has written."""
    command = ["git", "archive", RELEASE, "graphshard", "passes"]
    if not shutil.which("git"):
        pytest.skip("needs git, to take the released code from the history")
    archive = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a git clone whose history has the released commit, {RELEASE}")
    code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(code)
    Decoder().export(folder / "model.onnx")
    np.savez(folder / "data.npz", **Decoder.data(20))
    script = Path(__file__).with_name("write_files.py")
    command = [sys.executable, script, code, json.dumps(SHARDED), json.dumps(TRAINING)]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(code)}, check=True)
    return folder


@pytest.fixture
def stored(stored_by_release, tmp_path, monkeypatch):
    """A copy of them, as the working folder."""
    monkeypatch.chdir(shutil.copytree(stored_by_release, tmp_path / "stored"))
