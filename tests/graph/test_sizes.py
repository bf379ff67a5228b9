"""Symbolic sizes are onnxruntime's own, for every feed."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

import graphshard
from graphshard.graph.facts import shape_of
from graphshard.graph.program import Program
from graphshard.passes.context import Context
from graphshard.passes.manager import PassManager
from graphshard.passes.prepare.canonicalize import Canonicalize
from graphshard.passes.prepare.infer_sizes import InferSizes
from graphshard.plan.syntax import read_plan
from graphshard.sharding.size import evaluate
from tests.harness import check, make_model, run_stock


def inferred(model, mesh="x=2"):
    program = Program(ir.serde.deserialize_model(model))
    PassManager([Canonicalize, InferSizes], Context(program, read_plan(mesh, None, None))).run()
    return [shape_of(value) for value in program.graph.outputs]


def graph(body, inputs="float[a] x, float[b] y", constants=""):
    return f"g ({inputs}) => (out) <{constants}> {{ {body} }}".replace("<>", "")


BOUNDS = [-(2**63), -9, -2, -1, 0, 1, 3, 9, 2**63 - 1]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_lengths(step):
    for start, stop in itertools.product(BOUNDS, BOUNDS):
        constants = f"int64[1] s = {{{start}}}, int64[1] e = {{{stop}}}, int64[1] t = {{{step}}}"
        text = graph('out = Slice (x, s, e, "", t)', "float[a] x", constants)
        ((length,),) = inferred(make_model(text, sizes={"a": 1})[0])
        for a in 1, 2, 5:
            model, feed = make_model(text, sizes={"a": a})
            assert evaluate(length, {"a": a}, -1) == len(run_stock(model, feed)["out"])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("out = Add (x, y)", "(broadcast(a, b),)"),
        ("out = Concat <axis = 0> (x, y, x)", "(2*a + b,)"),
        ("n = Shape (y) out = Slice (x, zero, n)", "(min(a, b),)"),
        ("n = Shape (x) t = Concat <axis = 0> (n, rest) out = Reshape (x, t)", "(a, 1)"),
        (
            "n = Shape (x) m = Shape (y) p = Mul (n, m) q = Div (p, n) out = Expand (x, q)",
            "(broadcast(a, b),)",
        ),
        ("out = NonZero (x)", "(1, size_0)"),
        (
            "n = Shape (x) t = Concat <axis = 0> (n, rest) is = Equal (t, rest) "
            "u = Where (is, one, t) out = Expand (one, u)",
            "(a, 1)",
        ),
    ],
)
def test_symbolic_shape(body, expected):
    constants = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1}"
    model, _ = make_model(graph(body, constants=constants), sizes={"a": 2, "b": 2})
    assert str(inferred(model)[0]) == expected


def test_sizes_that_may_broadcast_are_right_for_every_feed():
    sizes = [{"a": 5, "b": 5}, {"a": 1, "b": 5}, {"a": 5, "b": 1}]
    check(graph("out = Add (x, y)"), "x=2", "x=x", "y=x", sizes=sizes)


def test_a_short_slice_is_not_taken_for_its_limit():
    text = graph(
        "s = Slice (x, zero, eight) n = Shape (s) out = Cast <to = 1> (n)",
        "float[a] x",
        "int64[1] zero = {0}, int64[1] eight = {8}",
    )
    check(text, "x=2", "x=x", sizes=[{"a": 3}, {"a": 11}])


def test_first_row_broadcasts_over_a_split_batch():
    text = graph(
        "first = Slice (x, zero, one) out = Sub (x, first)",
        "float[a,3] x",
        "int64[1] zero = {0}, int64[1] one = {1}",
    )
    assert check(text, "dp=2", sizes=[{"a": 5}, {"a": 1}]).spec("out/shard") == "[a:dp, 3]"


def test_dp_follows_differently_named_batches_and_checks_them():
    text = graph("out = Add (x, y)")
    sharded = check(text, "dp=2", sizes={"a": 5, "b": 5})
    assert sharded.collectives == ["AllGather"]
    feed = {"x": np.ones(2, np.float32), "y": np.ones(1, np.float32)}
    with pytest.raises(graphshard.InputError, match=r"'y' has shape \[1\].*must be 2"):
        graphshard.run(sharded.model.path, feed)


def test_a_position_table_sliced_by_the_length_follows_the_tokens():
    text = graph(
        "n = Shape <end = 1> (x) rows = Slice (table, zero, n) out = Add (x, rows)",
        "float[a,3] x, float[8,3] table",
        "int64[1] zero = {0}",
    )
    sharded = check(text, "x=2", "x=x,_", weights="table", sizes=[{"a": 5}, {"a": 8}])
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])
    with pytest.raises(graphshard.InputError, match=r"min\(8, a\) equals dimension 0 of 'x'"):
        graphshard.run(sharded.model.path, {"x": np.ones((9, 3), np.float32)})


def test_sizes_that_depend_on_data():
    text = graph(
        "keep = Greater (y, zero) rows = Compress <axis = 0> (x, keep) h = Tanh (rows) "
        "n = Size (h) f = Cast <to = 1> (n) out = Div (h, f)",
        "float[a,4] x, float[a] y",
        "float zero = {0}",
    )
    sharded = check(text, "x=3", "x=x,_", "h=x,_", sizes=[{"a": 9}, {"a": 2}])
    assert ":x" in sharded.spec("h")


def test_sharding_resumes_after_an_unknown_op_whose_shape_is_declared():
    text = """g (float[n,4] x, float[4,4] v, float[4,4] w) => (float[n,4] out) <float[n,4] h> {
        a = MatMul (x, v)
        h = com.microsoft.Trilu (a)
        out = MatMul (h, w)
    }"""
    sharded = check(text, "dp=2", weights="v w", sizes={"n": 6})
    assert sharded.fallbacks == ["Trilu"]
    assert sharded.flop_share({"x": np.ones((6, 4))}) == 0.5


def test_a_wrong_declared_shape_is_an_error_and_never_a_wrong_number():
    text = """g (float[n,4] x) => (out) <float[n,4] h, int64[4] pads = {1, 0, 0, 0}> {
        h = com.microsoft.Pad (x, pads)
        m = Size (h)
        out = Cast <to = 1> (m)
    }"""
    with pytest.raises(Exception, match="dimension 0 of 'h' equals dimension 0 of 'x'"):
        check(text, "dp=2", sizes={"n": 6})


def test_two_spellings_of_a_strided_length_are_one_size():
    text = """g (float[b,8,n] x, float[8,8,3] w) => (out)
    <int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}, int64[2] heads = {-1, 4}> {
        y = Conv <strides = [2]> (x, w)
        tokens = Transpose <perm = [0, 2, 1]> (y)
        batch = Shape <end = 1> (x)
        length = Shape <start = 2> (x)
        room = Sub (length, three) steps = Div (room, two) count = Add (steps, one)
        target = Concat <axis = 0> (batch, count, heads)
        out = Reshape (tokens, target)
    }"""
    model, _ = make_model(text, sizes={"b": 1, "n": 9})
    assert inferred(model)[0][2:] == (2, 4)
    check(text, "dp=2", weights="w", sizes=[{"b": 3, "n": 9}, {"b": 1, "n": 3}, {"b": 2, "n": 12}])


@pytest.mark.parametrize("a", [1, 2, 4, 5, 8])
def test_division_of_a_negative_size_rounds_towards_zero(a):
    constants = "int64[1] four = {4}, int64[1] two = {2}"
    text = graph("n = Shape (x) d = Sub (n, four) out = Div (d, two)", "float[a] x", constants)
    check(text, "x=2", "x=x", sizes={"a": a})


@pytest.mark.parametrize(
    "scaling",
    [
        "m = Mul (f, two) g = Floor (m)",
        "m = Mul (half, f) g = Ceil (m)",
        "m = Div (f, three) g = Identity (m)",
    ],
)
def test_sizes_pass_through_floating_point(scaling):
    text = f"""g (float[b,1,h,7] x) => (out) <float two = {{2}}, float half = {{0.5}}, float three = {{3}}> {{
        front = Shape <end = 2> (x) space = Shape <start = 2> (x)
        f = Cast <to = 1> (space) {scaling} scaled = Cast <to = 7> (g)
        sizes = Concat <axis = 0> (front, scaled)
        resized = Resize (x, "", "", sizes) n = Size (resized) d = Cast <to = 1> (n) out = Mul (resized, d)
    }}"""
    sharded = check(text, "dp=2", sizes=[{"b": 3, "h": 9}, {"b": 1, "h": 4}, {"b": 2, "h": 11}])
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])


def test_a_chain_of_slices_keeps_a_short_size():
    body = " ".join(f"v{at + 1} = Slice (v{at}, one, back)" for at in range(30))
    constants = "int64[1] one = {1}, int64[1] back = {-1}"
    text = graph(f"{body} out = Neg (v30)", "float[a] v0", constants)
    assert str(inferred(make_model(text, sizes={"a": 1})[0])[0]) == "(max(0, a - 60),)"


def test_a_size_that_doubles_at_each_node_is_left_to_the_run():
    body = " ".join(f"v{at + 1} = Slice (v{at}, back, past, zero, down)" for at in range(12))
    constants = (
        "int64[1] back = {-2}, int64[1] past = {0}, int64[1] zero = {0}, int64[1] down = {-1}"
    )
    text = graph(f"{body} out = Neg (v12)", "float[a,4] v0", constants)
    assert len(str(inferred(make_model(text, sizes={"a": 1})[0]))) < 10_000
    check(text, "x=2", "v0=_,x", sizes=[{"a": 40}, {"a": 3}])


def test_a_sum_of_many_sizes():
    inputs = ", ".join(f"float[n{at},2] x{at}" for at in range(300))
    joined = ", ".join(f"x{at}" for at in range(300))
    text = graph(f"out = Concat <axis = 0> ({joined})", inputs)
    check(text, "x=2", "x0=_,x", sizes={f"n{at}": at % 3 + 1 for at in range(300)})


@pytest.mark.parametrize("mesh", ["dp=2", "tp=2"])
def test_a_slice_that_does_cut_is_not_assumed_to_stay_in_range(mesh):
    text = graph(
        "cut = Slice (x, zero, six, one) batch = Shape <end = 1> (x) "
        "target = Concat <axis = 0> (batch, heads) out = Reshape (cut, target)",
        "float[b,s,8] x",
        "int64[1] zero = {0}, int64[1] one = {1}, int64[1] six = {6}, int64[3] heads = {-1, 2, 4}",
    )
    check(text, mesh, sizes=[{"b": 2, "s": 8}, {"b": 3, "s": 4}])


def test_dp_assumes_nothing_of_other_dimensions_than_the_batch():
    text = graph("out = Add (x, y)", "float[b,s,4] x, float[b,m,4] y")
    sizes = [{"b": 4, "s": 3, "m": 3}, {"b": 3, "s": 3, "m": 1}]
    assert check(text, "dp=2", sizes=sizes).collectives == ["AllGather"]


def test_two_cuts_of_one_length_assume_nothing():
    text = graph(
        "p = Slice (x, zero, four) q = Slice (x, zero, six) r = Slice (q, zero, four) out = Add (p, r)",
        "float[a] x",
        "int64[1] zero = {0}, int64[1] four = {4}, int64[1] six = {6}",
    )
    check(text, "x=2", "x=x", sizes=[{"a": 3}, {"a": 5}, {"a": 9}])


def test_a_computed_target_that_turns_out_to_copy_is_an_error():
    text = graph(
        "n = Shape (y) target = Concat <axis = 0> (n, rest) r = Reshape (x, target) out = Shape (r)",
        "float[a,4] x, float[b] y",
        "int64[1] rest = {-1}",
    )
    sharded = check(text, "x=2", "x=x,_", sizes={"a": 2, "b": 4})
    with pytest.raises(Exception, match="graphshard requires"):
        sharded.run_unrolled({"x": np.ones((2, 4), np.float32), "y": np.ones(0, np.float32)})


@pytest.mark.parametrize(
    "wraps",
    ["d = Sub (n, nine) w = Cast <to = 12> (d)", "c = Cast <to = 6> (n) w = Mul (c, large)"],
)
def test_sizes_that_wrap_around_are_left_to_the_run(wraps):
    constants = "int64[1] nine = {9}, int32[1] large = {1103515245}"
    text = graph(f"n = Shape (x) {wraps} out = Cast <to = 7> (w)", "float[a] x", constants)
    check(text, "x=2", "x=x", sizes={"a": 7})


def test_padding_to_a_multiple_keeps_the_batch_split():
    text = graph(
        "n = Shape <start = 1> (x) d = Neg (n) extra = Mod (d, four) "
        "pads = Concat <axis = 0> (none, extra) out = Pad (x, pads)",
        "float[b,s] x",
        "int64[1] four = {4}, int64[3] none = {0, 0, 0}",
    )
    sharded = check(text, "dp=2", sizes=[{"b": 3, "s": 5}, {"b": 2, "s": 8}])
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])
