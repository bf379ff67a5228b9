"""The benchmark's harness: it refuses outputs that disagree, and gets its ratios right."""

import sys
from functools import partial

import numpy as np
import onnx
import pytest

from tools.bench import results, table
from tools.bench.measure import largest_error, measure
from tools.bench.peers import stock
from tools.bench.results import Figures, Result
from tools.bench.row import GRAPHSHARD, BenchError, Contender, Row, Target


def row(*targets):
    return Row("row", "some work", lambda workspace: {}, targets)


@pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")
def test_contenders_are_timed_only_if_their_outputs_agree(tmp_path):
    text = (
        '<ir_version: 10, opset_import: ["" : 20]> g (float[2] x) => (float[2] y) { y = Neg (x) }'
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")

    def contender(*x):
        return Contender(partial(stock.forward, tmp_path / "model.onnx", {"x": np.float32(x)}))

    result = measure(row(), {"right": contender(1, 100), "near": contender(1.001, 100)}, rounds=2)
    assert result.error == pytest.approx(1e-5, rel=1e-2)
    assert [len(figures.seconds) for figures in result.figures.values()] == [2, 2]
    with pytest.raises(BenchError, match=r"of wrong and right differ by 1\.0e-02"):
        measure(row(), {"right": contender(1, 100), "wrong": contender(2, 100)}, rounds=2)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([[1.0], [np.nan]], [[1.0], [1.0]]),
        ([[1.0]], [[1.0, 1.0]]),
        ([[1.0]], [[1.0], [1.0]]),
        ([[50_000]], [[50_001]]),
        ([], []),
    ],
)
def test_what_no_tolerance_excuses(actual, expected):
    assert not largest_error([*map(np.array, actual)], [*map(np.array, expected)]) <= 1


def test_ratios_are_of_medians_and_survive_a_merge(tmp_path):
    figures = {GRAPHSHARD: Figures([9, 1, 2], 900, 30), "peer": Figures([3, 3, 1], 600, 60)}
    path = tmp_path / "results.json"
    results.merge(path, {"row": Result({}, None, "before")})
    results.merge(path, {"row": Result(figures, 0, "after")})
    results.merge(path, {"other": Result({}, None, "after")})
    targets = row(
        Target("peer", at_least=1.5),
        Target("peer", at_least=1.6),
        Target("peer", at_most=1),
        Target("peer", at_most=1, measure="peak memory"),
        Target("peer", at_most=0.6, measure="activation memory"),
        Target("peer"),
    )
    found = results.compare(targets, results.load(path)["row"])
    assert [each.ratio for each in found] == pytest.approx([1.5, 1.5, 2 / 3, 1.5, 0.5, 1.5])
    assert [each.met for each in found] == [True, False, True, False, True, None]
    assert (
        "| 2,000 ms (1,500 to 5,500) | 3,000 ms (2,000 to 3,000) | 1.50× as fast | ≥ 1.6× | **no** |"
        in table.markdown(found)
    )
