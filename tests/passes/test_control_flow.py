"""Specs pass into If, Loop, Scan and functions."""

import pytest

import graphshard
from tests.harness import check, make_model, run_stock, shard

MLP_IN_BRANCHES = """g (bool flag, float[n,4] a, float[4,16] up, float[16,4] down) => (float[n,4] out) {
    out = If (flag) <
        then_branch = t () => (float[n,4] y) { h = MatMul (a, up) r = Relu (h) y = MatMul (r, down) },
        else_branch = e () => (float[n,4] y) { h = MatMul (a, up) r = Tanh (h) y = MatMul (r, down) }>
}"""


@pytest.mark.parametrize("flag", [True, False])
def test_tp_finds_weights_used_in_both_branches(flag):
    sharded = check(MLP_IN_BRANCHES, "tp=2", weights="up down", feed={"flag": flag}, sizes={"n": 3})
    assert (sharded.spec("up"), sharded.spec("down")) == ("[4, 16:tp]", "[16:tp, 4]")
    assert (sharded.collectives, sharded.fallbacks) == (["AllReduce", "AllReduce"], [])


def test_a_split_batch_goes_through_an_if_with_no_collective_inside():
    sizes = [{"n": 5}, {"n": 1}]
    sharded = check(MLP_IN_BRANCHES, "dp=2", weights="up down", feed={"flag": True}, sizes=sizes)
    assert sharded.collectives == ["AllGather"]


@pytest.mark.parametrize("flag", [True, False])
def test_what_one_branch_proves_does_not_bind_the_other(flag):
    text = """g (bool flag, float[n,k] a, float[m,3] b) => (out) {
        out = If (flag) <
            then_branch = t () => (y) { y = MatMul (a, b) },
            else_branch = e () => (z) { z = Neg (a) }>
    }"""
    sizes = {"n": 5, "k": 4, "m": 4 if flag else 7}
    check(text, "x=2", "a=x,_", "b=x,_", feed={"flag": flag}, sizes=sizes)


def test_a_branch_that_never_runs_may_be_invalid():
    text = """g (float[n,3] a) => (out) <int64 one = {1}, int64[1] last = {1}> {
        shape = Shape (a)
        hidden = Abs (shape)
        b = Reshape (a, hidden)
        width = Gather (shape, one)
        narrow = Equal (width, one)
        kept = If (narrow) <
            then_branch = t () => (y) { y = Squeeze (b, last) },
            else_branch = e () => (z) { z = Identity (b) }>
        out = Tanh (kept)
    }"""
    assert check(text, "dp=2", sizes={"n": 5}).collectives == ["AllGather"]


def test_a_loop_carries_a_split_value():
    text = """g (float[n,3] a, float[3,3] w, int64 trips) => (float[n,3] out, float[t,n,3] seen) {
        out, seen = Loop (trips, "", a) <body = b (int64 i, bool go, float[n,3] h) => (go, next, each) {
            mixed = MatMul (h, w)
            next = Tanh (mixed)
            each = Neg (h)
        }>
    }"""
    sharded = check(text, "dp=2", weights="w", feed={"trips": 3}, sizes=[{"n": 5}, {"n": 1}])
    assert sharded.collectives == ["AllGather", "AllGather"]


def test_a_carried_value_may_grow():
    text = """g (float[n,3] a) => (out) <int64 trips = {3}, bool yes = {1}> {
        out = Loop (trips, yes, a) <body = b (int64 i, bool go, float[n,?] h) => (go, next) {
            size = Size (h)
            scale = Cast <to = 1> (size)
            more = Mul (a, scale)
            next = Concat <axis = 1> (h, more)
        }>
    }"""
    assert check(text, "dp=2", sizes={"n": 5}).collectives == ["AllGather"]
    check(text, "x=2", "a=_,x", sizes={"n": 5})


def test_ranks_agree_on_when_a_loop_stops():
    text = """g (float[5,2] a) => (float[5,2] out) <bool yes = {1}, float limit = {100}> {
        out = Loop ("", yes, a) <body = b (int64 i, bool go, float[5,2] h) => (bool on, next) {
            next = Add (h, h)
            size = Abs (next)
            total = ReduceSum <keepdims = 0> (size)
            on = Less (total, limit)
        }>
    }"""
    assert check(text, "x=3", "a=x,_").collectives == ["AllReduce", "AllGather"]


@pytest.mark.parametrize("spec", ["x,_,_", "_,x,_", "_,_,x"])
def test_scan_with_axes_and_directions(spec):
    text = """g (float[n,t,3] steps, float[n,3] start) => (float[n,3] last, float[n,3,t] all) {
        last, all = Scan (start, steps) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[n,3] h, float[n,3] step) => (float[n,3] next, float[n,3] each) {
                sum = Add (h, step)
                next = Tanh (sum)
                each = Neg (sum)
            }>
    }"""
    sharded = check(text, "x=2", f"steps={spec}", sizes={"n": 5, "t": 4})
    assert sharded.fallbacks == []
    assert spec == "_,x,_" or sharded.collectives == ["AllGather", "AllGather"]


def test_sequences_run_replicated():
    text = """g (float[4,3] a, float[4,3] b) => (float[8,3] out) {
        h = Tanh (a)
        both = SequenceConstruct (h, b)
        mapped = SequenceMap (both) <body = f (float[4,3] item) => (float[4,3] sum) { sum = Add (item, h) }>
        out = ConcatFromSequence <axis = 0> (mapped)
    }"""
    assert check(text, "x=2", "a=x,_").fallbacks == ["SequenceConstruct", "SequenceMap"]


def test_a_map_output_runs_replicated():
    text = """<ir_version: 10, opset_import: ["" : 20, "ai.onnx.ml" : 1]>
    g (float[n,3] a) => (seq(map(int64, float)) out) {
        shares = Softmax (a)
        out = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 5, 6]> (shares)
    }"""
    model, feed = make_model(text, sizes={"n": 5})
    sharded = shard(model, "dp=2")
    assert sharded.model.proto.graph.output[0].type == model.graph.output[0].type
    assert graphshard.run(sharded.model.path, feed) == run_stock(model, feed)


def test_a_function_of_an_older_opset():
    text = """<ir_version: 10, opset_import: ["" : 17, "local" : 1]>
    g (float[4,3] a) => (out) { out = local.Mean (a) }
    <domain: "local", opset_import: ["" : 14]>
    Mean (value) => (mean) { mean = ReduceMean <axes = [0]> (value) }"""
    assert check(text, "x=2", "a=x,_").collectives == ["AllReduce"]


def test_deeply_nested_loops_whose_values_grow():
    body = "r16 = Concat <axis = 1> (h16, a)"
    for depth in reversed(range(16)):
        body = f"""r{depth} = Loop (once, yes, h{depth}) <body = b{depth} (int64 i{depth}, bool go{depth},
            float[?,?] h{depth + 1}) => (go{depth}, r{depth + 1}) {{ {body} }}>"""
    text = f"""g (float[n,3] a) => (r0) <int64 once = {{1}}, bool yes = {{1}}> {{ h0 = Neg (a) {body} }}"""
    assert shard(make_model(text, sizes={"n": 5})[0], "dp=2").collectives == ["AllGather"]


def test_an_input_that_a_branch_needs_split_is_scattered_outside_it():
    """Only then can a kept shard, such as a cache, be fed in its place."""
    feed = {"flag": True}
    sharded = check(MLP_IN_BRANCHES, "dp=2", weights="up down", feed=feed, sizes={"n": 5})
    assert sharded.model.manifest.inputs[1].shard is not None


def test_what_an_opaque_body_captures_is_gathered_before_it():
    text = """g (float[4,2] a) => (out) {
        h = Relu (a)
        rows = SplitToSequence (a)
        mapped = SequenceMap (rows) <body = f (float[1,2] row) => (float[4,2] sum) { sum = Add (row, h) }>
        out = ConcatFromSequence <axis = 0> (mapped)
    }"""
    assert check(text, "x=2", "a=x,_").fallbacks == ["SplitToSequence", "SequenceMap"]
