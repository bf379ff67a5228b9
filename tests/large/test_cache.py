"""A kept cache grows in place, and no handle ever changes."""

import numpy as np
import pytest

import graphshard
from tests.harness import assert_same, run_stock, shard
from tests.large.decoders import FUSED, PASTS, PRESENTS, decoder
from tests.large.watched import Watched

MODEL = decoder(FUSED)
EMPTY = [np.zeros((2, 3, 0, 16), np.float32)] * 2


def feed_of(ids, cache, padding=0):
    mask = np.ones((2, cache[0].shape[2] + len(ids)), np.int64)
    mask[1, mask.shape[1] - padding :] = 0
    feed = {"input_ids": np.array([ids, ids]) + np.array([[0], [9]]), "attention_mask": mask}
    return feed | dict(zip(PASTS, cache, strict=True))


@pytest.mark.parametrize(
    "mesh", ["tp=2", *(pytest.param(m, marks=pytest.mark.full) for m in ("dp=3", "tp=1", "pp=2"))]
)
def test_handles_keep_their_values_whatever_later_runs_do(mesh):
    sharded, states = shard(MODEL, mesh), [(EMPTY, EMPTY)]
    with graphshard.Session(sharded.model.path, threads=1) as session:

        def step(start, ids, padding=0):
            handles, arrays = states[start]
            logits, *kept = session.run(None, feed_of(ids, handles, padding), keep=PRESENTS)
            expected = run_stock(MODEL, feed_of(ids, arrays, padding))
            assert_same({"logits": logits}, {"logits": expected["logits"]})
            states.append((kept, [expected[name] for name in PRESENTS]))

        step(0, [1, 2, 3])
        for token in 4, 5, 6:
            step(-1, [token])
        step(2, [7])  # a second way on from an earlier state
        step(4, [8], padding=3)  # a shorter row, whose token lands inside the cache
        for token in range(70):  # past the end of the buffer
            step(4 if not token else -1, [token])
        handles, arrays = states[-1]
        whole = dict(
            zip(["logits", *PRESENTS], session.run(None, feed_of([9], handles)), strict=True)
        )
        assert_same(whole, run_stock(MODEL, feed_of([9], arrays)))
        for handles, arrays in states[1:]:
            assert_same(dict(enumerate(h.numpy() for h in handles)), dict(enumerate(arrays)))
        handle = handles[0]
        for index, axis in (-1, 2), (2, 1), (1, -4):
            np.testing.assert_array_equal(
                handle.take(index, axis), handle.numpy().take(index, axis)
            )
        with pytest.raises(graphshard.InputError, match="no index 3 along axis 1"):
            handle.take(3, 1)


@pytest.mark.parametrize(("mesh", "local"), [("tp=2", [2, 2]), ("dp=2", [1, 3]), ("tp=1", [2, 3])])
def test_past_and_present_share_a_buffer(mesh, local, watched):
    sharded, states = shard(MODEL, mesh), [EMPTY]
    with graphshard.Session(sharded.model.path, threads=1) as session:
        for token in range(5):
            states.append(session.run(PRESENTS, feed_of([token], states[-1]), keep=PRESENTS))
        addresses, shapes = zip(*session._ranks.call(Watched.places)[::2], strict=True)
    assert len(set(addresses[1:])) == 1
    assert list(shapes) == [[*local, length, 16] for length in range(1, 6)]
