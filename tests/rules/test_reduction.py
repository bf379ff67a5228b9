import numpy as np
import pytest

from tests.harness import check
from tests.rules.one_node import integers, moved, split_each

KINDS = "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare".split()  # noqa: SIM905
NAN, INF = np.nan, np.inf


def reduction(kind, dtype="float", shape="n,m", axes="-1", attributes="keepdims = 0", result="?"):
    count = len(axes.split(",")) if axes else 0
    return f"""g ({dtype}[{shape}] x) => ({dtype}[{result}] y) <int64[{count}] axes = {{{axes}}}>
        {{ y = Reduce{kind} <{attributes}> (x, axes) }}"""


@pytest.mark.parametrize("kind", KINDS)
def test_a_reduced_dimension_costs_one_all_reduce(kind):
    sizes = [{"n": 2, "m": 5}, {"n": 5, "m": 2}]
    text = reduction(kind).replace("(x, axes)", "(z, axes)").replace("{ y", "{ z = Exp (x) y")
    assert split_each(text, sizes=sizes) == [[], ["AllReduce"]]


@pytest.mark.parametrize("dtype", ["int32", "float16"])
@pytest.mark.parametrize("kind", KINDS)
def test_other_types_over_two_axes(kind, dtype):
    text = reduction(kind, dtype, "2,3,2", "0,2", "keepdims = 1", "1,3,1")
    sharded = check(text, "p=3,q=2", "x=p,_,q", feed={"x": integers(1, 9, 2, 3, 2)})
    assert moved(sharded) == ["AllReduce"]


def test_an_integer_mean_is_rounded_once_and_does_not_overflow():
    x = [[-7, 2, 1, 0, -2], [2**30] * 5, [1] * 5]
    split_each(reduction("Mean", "int32", "3,5"), only=[1], feed={"x": x})


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("Sum", [6e4, 6e4, -6e4, -6e4, 1]),
        ("Mean", [6e4] * 5),
        ("L2", [300] * 5),
        ("LogSum", [6e4] * 5),
        ("Prod", [1e3, 1e3, 1e-3, 1e-3, 1]),
    ],
)
def test_float16_parts_do_not_overflow(kind, row):
    split_each(reduction(kind, "float16", "1,5"), only=[1], feed={"x": [row]})


@pytest.mark.parametrize("kind", ["Max", "Min", "LogSumExp"])
def test_nan_and_infinity(kind):
    x = [[NAN, 1, 2], [1, NAN, 2], [1, 2, NAN], [-INF] * 3, [1, INF, 2], [-INF, 1, 500]]
    split_each(reduction(kind, shape="6,3"), only=[1], feed={"x": x})


@pytest.mark.parametrize("kind", ["Max", "Min"])
def test_bool_with_an_empty_shard(kind):
    x = [[0, 0], [0, 1], [1, 1], [1, 0]]
    assert split_each(reduction(kind, "bool", "4,2"), feed={"x": x}) == [[], ["AllReduce"]]


@pytest.mark.parametrize("kind", ["Mean", "L2", "Max"])
def test_empty_axes_mean_all_or_none(kind):
    nothing = reduction(kind, "float", "2,5", "", "noop_with_empty_axes = 1", "2,5")
    assert split_each(nothing, only=[0]) == [[]]
    assert split_each(reduction(kind, "float", "2,5", "", result=""), only=[0]) == [["AllReduce"]]
