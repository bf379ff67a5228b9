import pytest

from graphshard.runtime.wire.link import Link
from tests.large.watched import Watched


@pytest.fixture
def traffic(monkeypatch):
    """The length of everything that this process sends to its ranks, or receives from them."""
    lengths = []
    send, read_into = Link.send, Link.read_into

    def counting_send(self, document, buffers=()):
        lengths.append(len(repr(document)) + sum(map(len, buffers)))
        send(self, document, buffers)

    def counting_read(self, buffer):
        lengths.append(len(buffer))
        read_into(self, buffer)

    monkeypatch.setattr(Link, "send", counting_send)
    monkeypatch.setattr(Link, "read_into", counting_read)
    return lengths


@pytest.fixture
def watched(monkeypatch):
    monkeypatch.setattr("graphshard.runtime.session.Inference", Watched)
