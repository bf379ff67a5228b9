"""Sizes and specs compare by identity, so every way to get an equal one must give the same one."""

import copy
import gc
import pickle
import weakref

import numpy as np

from graphshard.sharding import Mesh, ShardingSpec
from graphshard.sharding.size import minimum, parse, symbol


def test_equal_sizes_are_one_object():
    size = minimum(symbol("n") // 3, 7) * (symbol("m") + 1)
    assert size is parse("min(7, n // 3) + m * min(n // 3, 7)")
    assert size is copy.deepcopy(size) is pickle.loads(pickle.dumps(size))
    assert size != size + 1


def test_equal_specs_are_one_object():
    spec = ShardingSpec.parse("x,_", Mesh("x=2,y=2"), (symbol("n"), 4)).as_partial(["y"])
    again = ShardingSpec(Mesh({"x": 2, "y": 2}), [symbol("n"), 4]).as_partial("y").split(0, "x")
    assert spec is again is copy.deepcopy(spec) is pickle.loads(pickle.dumps(spec))
    assert spec != spec.as_partial(["y"], "max")
    assert ShardingSpec(Mesh("x=2"), (4,)) != ShardingSpec(Mesh("x=3"), (4,))


def test_a_numpy_shape_does_not_reach_whoever_asks_next():
    first = ShardingSpec(Mesh("x=2"), tuple(np.array([1234567, 5])))
    assert first is ShardingSpec(Mesh("x=2"), (1234567, 5))
    assert list(map(type, first.shape)) == [int, int]


def test_an_unused_spec_is_freed():
    spec = weakref.ref(ShardingSpec(Mesh("x=2"), (7654321,)))
    gc.collect()
    assert spec() is None
