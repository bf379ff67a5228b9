import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from graphshard import InputError, Mesh, ShardingSpec
from graphshard.format.manifest import spec_from_json, spec_to_json
from graphshard.sharding.size import evaluate, symbol

MESH = Mesh("a=2,b=2")


def shards(spec):
    whole = np.arange(np.prod(spec.shape)).reshape(spec.shape)
    return [spec.shard(whole, rank).tolist() for rank in range(spec.mesh.size)]


@pytest.mark.parametrize(
    ("text", "mesh", "size", "lengths"),
    [
        ("x", "x=4", 10, [3, 3, 3, 1]),
        ("x", "x=4", 5, [2, 2, 1, 0]),
        ("x", "x=3", 0, [0, 0, 0]),
        ("a+b", "a=2,b=2", 10, [3, 2, 3, 2]),
        ("a+b", "a=2,b=2", 1, [1, 0, 0, 0]),
    ],
)
def test_each_rank_holds_the_ceiling_until_units_run_out(text, mesh, size, lengths):
    parts = shards(ShardingSpec.parse(text, Mesh(mesh), [size]))
    assert list(map(len, parts)) == lengths
    assert [element for part in parts for element in part] == list(range(size))
    symbolic = ShardingSpec.parse(text, Mesh(mesh), [symbol("n")])
    local = [symbolic.local_shape(rank)[0] for rank in range(len(lengths))]
    assert [evaluate(length, {"n": size}, 0) for length in local] == lengths


def test_the_first_axis_is_outermost():
    assert shards(ShardingSpec.parse("b+a", MESH, [4])) == [[0], [2], [1], [3]]


def test_a_factor_is_cut_in_whole_units():
    spec = ShardingSpec(Mesh("x=2"), (12,)).split(0, ["x"], outer=2, units=3)
    assert shards(spec) == [[0, 1, 2, 3, 6, 7, 8, 9], [4, 5, 10, 11]]
    assert str(spec) == "[(2)(3:x)(2)]"


def test_equal_layouts_are_equal():
    by_heads = ShardingSpec(MESH, (768,)).split(0, ["a"], units=12)
    assert by_heads == ShardingSpec.parse("a", MESH, [768])
    assert ShardingSpec.parse("x", Mesh("x=1"), [5]) == ShardingSpec(Mesh("x=1"), (5,))


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("a,...", "[4:a, 4, 4]"),
        (" ... , A + b ", "[4, 4, 4:a+b]"),
        ("a,…,b", "[4:a, 4, 4:b]"),
        ("a,_,...,b", "[4:a, 4, 4:b]"),
        ("Replicate", "[4, 4, 4]"),
    ],
)
def test_parses(text, printed):
    assert str(ShardingSpec.parse(text, MESH, [4, 4, 4])) == printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a", "2 dimensions"),
        ("a,_,_,...", "2 dimensions"),
        ("a,a", "used twice"),
        ("a,c", "no axis 'c'"),
        ("...,...", "only once"),
        ("a,", "bad spec"),
    ],
)
def test_refuses_bad_specs(text, message):
    with pytest.raises(InputError, match=message):
        ShardingSpec.parse(text, MESH, [4, 4])


def test_an_axis_is_split_or_partial_but_not_both():
    spec = ShardingSpec.parse("a", MESH, [4])
    assert str(spec.as_partial(["b"], "max")) == "[4:a] partial max over b"
    with pytest.raises(InputError, match="both split and partial"):
        spec.as_partial(["a"])


def test_two_and_a_half_dimensions():
    mesh = Mesh.tesseract(8, 2)
    assert ShardingSpec.parse("row,col", mesh, [256, 1024]).local_shape(5) == (128, 512)
    assert ShardingSpec.parse("depth+row,...,col", mesh, [16, 256]).local_shape(5) == (4, 128)


def test_swap_and_map_dims_follow_a_transposed_tensor():
    whole = np.arange(5 * 2 * 12).reshape(5, 2, 12)
    spec = ShardingSpec.parse("a,...", MESH, whole.shape).split(2, ["b"], outer=2, units=3)
    rotated = spec.map_dims({0: 1, 1: 2, 2: 0}, [12, 5, 2])
    for rank in range(4):
        part = spec.shard(whole, rank)
        assert_array_equal(spec.swap(0, 2).shard(whole.swapaxes(0, 2), rank), part.swapaxes(0, 2))
        assert_array_equal(rotated.shard(whole.transpose(2, 0, 1), rank), part.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("mapping", "message"),
    [({0: 1, 1: 1}, "both map to 1"), ({0: 2}, "outside"), ({1: 0}, "has no place")],
)
def test_map_dims_refuses_to_lose_a_split(mapping, message):
    with pytest.raises(InputError, match=message):
        ShardingSpec.parse("a,_", MESH, [4, 4]).map_dims(mapping, [4, 4])


def test_survives_json():
    mesh = Mesh("a=2,b=2,c=3,d=2")
    spec = ShardingSpec.parse("b+a,_", mesh, [symbol("n") + 1, 30])
    spec = spec.split(1, ["c"], outer=2, units=5).as_partial(["d"], "min")
    assert spec_from_json(json.loads(json.dumps(spec_to_json(spec))), mesh) == spec
