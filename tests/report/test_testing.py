import onnx
import pytest

from graphshard import InputError
from graphshard.testing import REFRESH, assert_golden, rewrite_diff

TEXT = """<ir_version: 10, opset_import: ["": 20]>
g (float[4, 6] a) => (float[4, 6] y) { y = Relu(a) }
"""
ROWS, COLUMNS = ({"mesh": "x=2", "shard": {"a": spec}} for spec in ("x,_", "_,x"))


@pytest.fixture
def graph(tmp_path, monkeypatch):
    monkeypatch.delenv(REFRESH, raising=False)
    (path := tmp_path / "relu.onnxtxt").write_text(TEXT)
    return path


def test_a_golden_file_is_written_on_request_and_then_held_to(graph, monkeypatch):
    with pytest.raises(AssertionError, match=f"relu.diff does not exist.*{REFRESH}=1"):
        assert_golden(graph, **ROWS)
    with monkeypatch.context() as refreshing:
        refreshing.setenv(REFRESH, "1")
        assert_golden(graph, **ROWS)
    golden = graph.with_suffix(".diff")
    assert "AllGather" in golden.read_text()
    for path in graph, golden:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_golden(graph, **ROWS)
    with pytest.raises(AssertionError, match=r"(?s)does not match.*\[4, 6:x\]"):
        assert_golden(graph, **COLUMNS)


def test_text_and_binary_graphs_give_the_same_diff(graph):
    onnx.save(onnx.parser.parse_model(TEXT), binary := graph.with_suffix(".onnx"))
    assert rewrite_diff(binary, "annotate", **ROWS) == rewrite_diff(graph, "annotate", **ROWS) != ""


def test_refuses_an_unknown_pass_or_weight(graph):
    with pytest.raises(InputError, match="no pass 'load': choose from canonicalize"):
        rewrite_diff(graph, "load", **ROWS)
    with pytest.raises(InputError, match="weight 'w'"):
        rewrite_diff(graph, weights=["w"], **ROWS)
