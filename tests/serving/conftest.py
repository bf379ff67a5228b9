import pytest

import graphshard
from tests.serving import tiny
from tests.serving.running import MAX_BATCH, MAX_QUEUE, served


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    tiny.write_llama(folder := tmp_path_factory.mktemp("llama"))
    graphshard.rewrite(folder / "model.onnx", folder / "out.onnx", mesh="tp=2")
    return folder


@pytest.fixture(scope="package")
def server(llama, tmp_path_factory):
    limits = "--max-batch", MAX_BATCH, "--max-queue", MAX_QUEUE
    with served(llama / "out.onnx", llama, tmp_path_factory.mktemp("server"), *limits) as running:
        yield running
    assert "Traceback" not in running.log.read_text()
