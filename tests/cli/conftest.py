import signal
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from graphshard.cli import main
from graphshard.testing import fill_weights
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
def cli(folder, monkeypatch, capfd):
    """Runs a command in this process, which is much quicker than starting one."""
    monkeypatch.setattr(signal, "signal", lambda number, handler: signal.getsignal(number))

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["graphshard", *map(str, args)])
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capfd.readouterr()
        return SimpleNamespace(status=exit_.value.code, out=out, err=err)

    return run
