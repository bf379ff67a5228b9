"""`tp=2` halves every architecture. docs/sharding.md has the table, and this holds it true."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphshard
import models
from tests.harness import assert_same, run_stock, shard

PAGE = Path(__file__).parents[2] / "docs" / "sharding.md"
ROW = r"^\| `(\w+)` \|[^|]*\| (\d+)% \| (\d+)% \| (\d+) \|$"
TABLE = {name: row for name, *row in re.findall(ROW, PAGE.read_text(encoding="utf-8"), re.M)}
NAMES = [name for name, module in models.RECIPES.items() if module == "architectures"]


def made_from_inputs(path):
    """The names of the values that depend on more than weights."""
    graph = onnx.load(path, load_external_data=False).graph
    found = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type != "Shape" and not found.isdisjoint(node.input):
            found.update(node.output)
    return found


def test_the_table_has_every_architecture():
    assert sorted(TABLE) == sorted(NAMES)


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_a_rank_has_little_over_half(corpus, name):
    source = corpus(name) / "model.onnx"
    feed = dict(np.load(source.with_name("inputs_odd.npz")))
    sharded = shard(source, "tp=2")
    assert (sharded.fallbacks, sharded.warnings) == ([], [])
    assert_same(sharded.run_unrolled(feed), run_stock(source, feed))

    report = graphshard.explain(sharded.model.path, inputs=feed)
    weights = 100 * max(rank.weight_bytes for rank in report.ranks) / report.weight_bytes
    flops = 100 * max(rank.flops for rank in report.ranks) / report.flops
    assert weights <= 62 and flops <= 65
    found = [weights, flops, len(report.collectives)]
    assert found == pytest.approx(list(map(int, TABLE[name])), abs=0.9)

    # No weight travels, be it whole or as the matrices that tokens pick from it.
    activations = made_from_inputs(source)
    assert {each.value for each in report.collectives} <= activations
    matrices = {
        shape[-2:]
        for weight in sharded.model.manifest.weights
        if len(shape := weight.spec.shape) == 3
    }
    for each in report.collectives:
        assert not any(each.target.endswith(f", {rows}, {columns}]") for rows, columns in matrices)
