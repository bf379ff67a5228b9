"""What `dp` takes for the batch."""

import numpy as np
import pytest

from tests.harness import check


def streaming(rows):
    return f"""g (float[2, {rows}, 8] cache, float[{rows}, 8] frame, float[8, 8] w)
            => (float[{rows}, 8] y, float[2, {rows}, 8] next)
            <int64 first = {{0}}, int64[1] lead = {{0}}, int64[1, 1] slot = {{1}}> {{
        past = Gather(cache, first) x = Add(frame, past) y = MatMul(x, w)
        new = Unsqueeze(y, lead) next = ScatterND(cache, slot, new) }}"""


def test_a_caches_layers_are_no_batch():
    sharded = check(streaming(1), "dp=2", weights="w")
    (warning,) = sharded.warnings
    assert sharded.collectives == []
    assert warning.startswith("mesh axis 'dp' splits nothing in this model")
    assert "no batch dimension of more than 1" in warning and "a dynamic batch" in warning
    sharded = check(streaming(4), "dp=2", weights="w")
    assert (sharded.flop_share({}), sharded.collectives) == (0.5, ["AllGather"] * 2)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2", "cp=2"])
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(
    "meeting", ["y = Add(x, row)", "s = Shape(x) all = Expand(row, s) y = Add(x, all)"]
)
def test_a_size_that_the_run_gives_may_be_1(mesh, count, meeting):
    text = f"""g (float[batch, 3, 6] x, int64[1] count, float[8, 3, 6] table) => (float[] y) <int64[1] zero = {{0}}> {{
        row = Slice(table, zero, count) {meeting} }}"""
    sizes = [{"batch": 4}, {"batch": 1}]
    check(text, mesh, weights="table", feed={"count": np.array([count])}, sizes=sizes)
