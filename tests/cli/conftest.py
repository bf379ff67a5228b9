from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from graphshard.testing import fill_weights
from tests.cli.calling import call
from tests.format.handmade import parse

MLP = """g (float[batch, 32] x, float[32, 64] up, float[64, 32] down) => (float[batch, 32] y) {
    wide = MatMul(x, up)
    active = Relu(wide)
    y = MatMul(active, down)
}"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, which holds in.onnx and in.npz."""
    monkeypatch.chdir(tmp_path)
    model = parse(MLP)
    del model.opset_import[1:]
    fill_weights(model.graph, ["up", "down"])
    onnx.save(model, "in.onnx")
    np.savez("in.npz", x=np.random.default_rng(0).standard_normal((3, 32), np.float32))
    return tmp_path


@pytest.fixture
def cli(folder, capfd):
    """Runs a command, and gives its status and what it printed."""

    def run(*args):
        status = call(*args)
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
