import ml_dtypes
import numpy as np
import pytest

from graphshard import InputError
from graphshard.report.compare import Tolerance, compare
from tests.format.handmade import parse

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("got", "expected", "agrees"),
    [
        ([100, 0.5], [100, 0], True),
        ([100, 1.5], [100, 0], False),
        ([INF, -INF, NAN, 1], [INF, -INF, NAN, 1], True),
        ([INF, 2], [INF, 1], False),
        ([INF, 1], [-INF, 1], False),
        ([NAN, 1], [1, 1], False),
        ([1, 1], [NAN, 1], False),
        ([1e-3], [0], False),
        ([-6e4, -6e4, 1, 2], [-6e4, -6e4, 1, 30], False),
        ([[1]], [1], False),
        ([], [], True),
        (1, 2, False),
    ],
)
def test_floats_are_held_to_their_tensors_scale(got, expected, agrees, dtype):
    result = compare("y", np.array(got, dtype), np.array(expected, dtype), Tolerance(0.01))
    assert (not result.problem) == agrees


@pytest.mark.parametrize(
    ("got", "expected"),
    [([2**60 + 1], [2**60]), ([True], [False]), (["a"], ["b"]), (np.int32([1]), np.int64([1]))],
)
def test_everything_else_is_exact(got, expected):
    got, expected, loose = np.array(got), np.array(expected), Tolerance(1, 1)
    assert compare("y", got, expected, loose).problem
    assert not compare("y", expected, expected, loose).problem


def test_says_where_the_first_difference_is():
    expected = np.zeros((2, 1 << 20), np.float32)
    got = expected.copy()
    got[1, 7:9] = 3
    assert compare("y", got, expected, Tolerance(0, 1)).problem == (
        "3.0 at [1, 7], expected 0.0; 2 of 2,097,152 elements are wrong,"
        " one by 3 where 1 is allowed"
    )


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("t = Neg(x)", "0.0001 of each output's scale"),
        ("t = Cast <to = 10> (x)", "0.01 of each output's scale, for a float16 model"),
        ("t = Cast <to = 16> (x)", "0.05 of each output's scale, for a bfloat16 model"),
        (
            "t, s, z = DynamicQuantizeLinear(x)",
            "0.06 of each output's scale, for a quantized model whose noise cannot be measured",
        ),
    ],
)
def test_types_inside_the_graph_widen_the_tolerance(body, text):
    model = parse(f"g (float[1] x) => (float[1] y) {{ {body} y = Cast <to = 1> (t) }}")
    assert str(Tolerance.choose(model, None, None, runnable=False)) == text
    assert Tolerance.choose(model, 0, 2, True) == Tolerance(0, 2)
    for bad in -1, NAN, INF:
        with pytest.raises(InputError, match="--rtol"):
            Tolerance.choose(model, bad, None, True)
