"""Random graphs under random plans, cut at random."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import assert_same, run_stock
from tests.pipeline.samples import staged
from tests.test_random_graphs import problems, seeded


def agrees(problem, data):
    model, feed, mesh, entries = problem
    names = [node.output[0] for node in model.graph.node]
    numbers = data.draw(st.lists(st.integers(0, 2), min_size=len(names), max_size=len(names)))
    table = dict(zip(names, sorted(numbers), strict=True))
    table = {name: table[name] for name in data.draw(st.sets(st.sampled_from(names), min_size=1))}
    if data.draw(st.booleans()):
        table = {names[0]: "all"} | table
    with tempfile.TemporaryDirectory() as folder:
        sharded = staged(Path(folder), model, feed, f"{mesh},pp=3", table, *entries)
    onnx.checker.check_model(sharded.model.proto)
    if batch := sharded.model.manifest.batch:
        assert_rows_are_independent(model, feed, sharded.model.manifest, batch)


def assert_rows_are_independent(model, feed, manifest, batch):
    shapes = {
        end.name: list(map(str, end.spec.shape)) for end in manifest.inputs + manifest.outputs
    }
    dims = {name: shape.index(batch) for name, shape in shapes.items() if batch in shape}
    halves = [
        run_stock(
            model,
            {n: np.array_split(a, 2, dims[n])[at] if n in dims else a for n, a in feed.items()},
        )
        for at in (1, 0)
        if at == 0 or feed[manifest.symbols[batch][0]].shape[manifest.symbols[batch][1]] > 1
    ][::-1]
    joined = {
        name: np.concatenate([half[name] for half in halves], dims[name]) if name in dims else first
        for name, first in halves[0].items()
    }
    assert_same(joined, run_stock(model, feed))


@seeded(25)
@given(problems(), st.data())
def test_random_stages(problem, data):
    agrees(problem, data)


@pytest.mark.full
@seeded(250)
@given(problems(), st.data())
def test_many_random_stages(problem, data):
    agrees(problem, data)
