import pytest

from tests.harness import make_model
from tools.llama_graph import Llama, llama

MLP = """g (float[batch, 256] x, float[256, 1024] up, float[1024, 256] down) => (float[batch, 256] y) {
    h = MatMul (x, up)  a = Relu (h)  y = MatMul (a, down)
}"""


@pytest.fixture
def save(tmp_path):
    """Writes a text model, and gives its path and a feed."""

    def write(text, weights="", **sizes):
        model, feed = make_model(text, weights, sizes=sizes)
        (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "in.onnx", feed

    return write


@pytest.fixture
def mlp(save):
    return save(MLP, "up down", batch=3)[0]


@pytest.fixture
def wide_mlp(save):
    """Its 17 MB of weights count for something beside a rank's process."""
    return save(MLP.replace("1024", "8192"), "up down", batch=3)[0]


@pytest.fixture
def decoder(tmp_path):
    """Writes a Llama-shaped model, whose weight file is sparse or absent."""

    def write(*shape, weights=True):
        model, length = llama(Llama(*shape), "llama.data")
        (tmp_path / "llama.onnx").write_bytes(model.SerializeToString())
        if weights:
            with (tmp_path / "llama.data").open("wb") as file:
                file.truncate(length)
        return tmp_path / "llama.onnx"

    return write
