"""How a rank runs its graph. All models run on the same two ranks."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from graphshard import InputError
from graphshard.format import ops
from graphshard.format.manifest import Boundary, Manifest
from graphshard.format.save import save_sharded
from graphshard.lowering.calls import TOKEN
from graphshard.runtime.options import Options
from graphshard.runtime.rpc.ranks import open_ranks
from tests.format.handmade import parse, run_stock
from tests.runtime.residents import Probe
from tests.runtime.samples import MESH, decoder_feed, save_decoder, save_unweighted

SUM = 'ai.graphshard.AllReduce <axes = ["x"], reduction = "sum">'
X = np.array([1, -2, 3], np.float32)


@pytest.fixture(scope="module")
def ranks():
    ranks = open_ranks(Probe, mesh=MESH, options=Options.checked(threads=1, timeout=60))
    yield ranks
    ranks.close()


@pytest.fixture
def load(ranks, tmp_path):
    """Opens a graph on the ranks, in which SUM is an AllReduce. Gives a function that runs it."""

    def load(text):
        model = onnx.shape_inference.infer_shapes(parse(text.replace("SUM", "Identity <sums = 1>")))
        for node in ops.walk(model.graph.node):
            if [attribute.name for attribute in node.attribute] == ["sums"]:
                node.CopyFrom(onnx.parser.parse_node(f"{node.output[0]} = {SUM}({node.input[0]})"))
        for node in ops.walk(model.graph.node):
            if node.name == "check":
                node.metadata_props.add(key=ops.REQUIRES, value="i is 0")
        names = [[info.name for info in side] for side in (model.graph.input, model.graph.output)]
        manifest = Manifest(MESH, *(list(map(Boundary, side)) for side in names))
        save_sharded(tmp_path / "out.onnx", model, manifest, lambda weight, rank: [])
        ranks.call(Probe.open, str(tmp_path / "out.onnx"))
        return lambda **feed: ranks.call(Probe.infer, feed, {}, {}, names[1], {}, [])[:-1]

    return load


def check(load, text, *feeds):
    """Both ranks hold the same values, so stock onnxruntime gets their sum by doubling."""
    run = load(text)
    plain = parse(text.replace("SUM", "Sum"))
    for node in ops.walk(plain.graph.node):
        if node.op_type == "Sum":
            node.input.append(node.input[0])
    for feed in feeds:
        for actual, expected in zip(run(**feed), run_stock(plain, **feed), strict=True):
            np.testing.assert_equal(actual, expected)
            assert np.shape(actual) == np.shape(expected)
            assert getattr(actual, "dtype", None) == getattr(expected, "dtype", None)


def test_outputs_that_are_inputs_constants_or_sizes(load):
    text = """
    g (float[n] x, float[2] unread) => (float[n] x, float[2] c, int64[1] s, float k, string[1] t)
    <float[2] c = {1, 2}, string[1] t = {"é"}> {
        s = Shape(x)
        k = Constant <value_float = 3.0> ()
    }"""
    check(load, text, {"x": X, "unread": X[:2]})


def test_collectives_with_no_node_before_between_or_after(load):
    check(load, "g (float[n] x) => (float[n] y) { a = SUM(x) y = SUM(a) }", {"x": X})


def test_strings_sequences_and_optionals_pass_a_collective_and_cross_the_link(load):
    text = """
    g (float[n] x, string[m] words, seq(float[n]) given, optional(float[n]) maybe)
        => (string[k] text, seq(float[n]) longer, bool has, bool had, optional(float[n]) none) {
        digits = Cast <to = 8> (x)
        list = SequenceInsert(given, x)
        empty = Optional <type = float[n]> ()
        total = SUM(x)
        text = Concat <axis = 0> (digits, words)
        longer = SequenceInsert(list, total)
        has = OptionalHasElement(empty)
        had = OptionalHasElement(maybe)
        none = Optional <type = float[n]> ()
    }"""
    words = np.array(["zoë", ""], object)
    check(
        load,
        text,
        {"x": X, "words": words, "given": [X, -X], "maybe": X},
        {"x": X, "words": words[:0], "given": [], "maybe": None},
    )


@pytest.mark.parametrize("x", [X, X[:0]])
def test_bfloat16_is_summed_and_crosses_the_link(load, x):
    run = load("""
    g (bfloat16[n] x) => (bfloat16[n] y) {
        a = Cast <to = 1> (x)
        b = Cast <to = 16> (a)
        c = SUM(b)
        y = Identity(c)
    }""")
    (y,) = run(x=x.astype(ml_dtypes.bfloat16))
    assert y.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(y.astype(np.float32), 2 * x)


def test_maps_come_out(ranks, tmp_path):
    model = parse("""g (float[n, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 7]> (x)
    }""")
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    save_sharded(tmp_path / "out.onnx", model, Manifest(MESH), lambda weight, rank: [])
    ranks.call(Probe.open, str(tmp_path / "out.onnx"))
    assert ranks.call(Probe.infer, {"x": X[None, :2]}, {}, {}, ["y"], {}, [])[:-1] == [
        [{4: 1, 7: -2}]
    ]


def test_if_with_collectives_captures_outer_values(load):
    text = """
    g (float[n] x, bool c) => (float[n] y, float[n] z) <float[3] w = {5, 6, 7}> {
        outer = Neg(x)
        y, z = If(c) <
            then_branch = a () => (float[n] a1, float[n] a2) <float[1] half = {0.5}> {
                p = Mul(outer, w)
                a1 = SUM(p)
                a2 = Mul(a1, half)
            },
            else_branch = b () => (float[n] b1, float[n] b2) {
                b1 = If(c) <
                    then_branch = t () => (float[n] t1) { t1 = Identity(w) },
                    else_branch = e () => (float[n] e1) { e1 = Add(outer, w) }
                >
                b2 = Constant <value = float[3] {1, 2, 3}> ()
            }
        >
    }"""
    check(load, text, {"x": X, "c": np.array(True)}, {"x": X, "c": np.array(False)})


@pytest.mark.parametrize("header", ["trips, go", 'trips, ""', '"", go'])
def test_loop_with_collectives_carries_scans_and_stops(load, header):
    text = """
    g (float[3] x, int64 trips, bool go) => (float[m] y, float[k, 3] rows) <int64 two = {2}> {
        y, rows = Loop(HEADER, x) <
            body = b (int64 i, bool on, float[m] grown) => (bool more, float[l] all, float[3] row) {
                f = Cast <to = 1> (i)
                scaled = Mul(x, f)
                row = SUM(scaled)
                all = Concat <axis = 0> (grown, row)
                more = Less(i, two)
            }
        >
    }""".replace("HEADER", header)
    cases = [(2, True), (9, True), (0, True), (9, False)]
    check(load, text, *({"x": X, "trips": np.array(n), "go": np.array(go)} for n, go in cases))


@pytest.mark.parametrize("operand", ["SUM(x)", "Neg(x)"])
def test_a_requirement_that_nothing_reads_holds_only_in_the_branch_taken(load, operand):
    run = load(
        """
    g (float[n] x, int64 i, bool c) => (float[n] y) <int64[1] only = {0}> {
        y = If(c) <
            then_branch = a () => (float[n] a1) {
                a1 = OPERAND
                [check] unread = Gather(only, i)
            },
            else_branch = b () => (float[n] b1) { b1 = Identity(x) }
        >
    }""".replace("OPERAND", operand)
    )
    np.testing.assert_array_equal(run(x=X, i=np.array(1), c=np.array(False)), [X])
    with pytest.raises(InputError, match=r"requires that i is 0$"):
        run(x=X, i=np.array(1), c=np.array(True))


def test_inputs_are_measured_once_a_shape(load, ranks):
    text = """
    g (float[n, 4] x) => (float[n, 2, 2] y, float[m] z) <int64[1] two = {2}, int64[1] any = {-1}> {
        width = Shape <start = -1> (x)
        half = Div(width, two)
        fixed = Concat <axis = 0> (any, half, two)
        y = Reshape(x, fixed)
        count = Size(x)
        doubled = Mul(count, two)
        both = Concat <axis = 0> (x, x)
        z = Reshape(both, doubled)
    }"""
    check(load, text, *({"x": np.ones((n, 4), np.float32)} for n in (1, 3, 1, 3)))
    assert [inputs for inputs, _ in ranks.call(Probe.segments)] == [["x", "count"]]
    assert ranks.call(Probe.size_computations) == 2


def test_equal_dimensions_are_checked_without_onnxruntime(load, ranks):
    run = load("""g (float[n] x, float[m] z) => (float[n] y) <int64[1] only = {0}, int64[1] copy> {
        n = Shape(x)
        m = Shape(z)
        same = Equal(n, m)
        differs = Not(same)
        i = Cast <to = 7> (differs)
        [check] unread = Gather(only, i)
        copy = Identity(n)
        sum = Add(x, z)
        y = Reshape(sum, copy)
    }""")
    np.testing.assert_array_equal(run(x=X, z=X), [2 * X])
    with pytest.raises(InputError, match=r"requires that i is 0$"):
        run(x=X, z=X[:1])
    assert not ranks.call(Probe.has_size_segment)


def test_a_sum_writes_over_no_value_that_is_still_needed(load):
    text = """
    g (float[n] x) => (float[n] y, float[n] c, float[n] d, float[n] e) {
        a = Neg(x)
        b = SUM(a)
        c = Add(a, b)
        d = SUM(c)
        e = SUM(x)
        spent = Mul(x, e)
        y = SUM(spent)
    }"""
    check(load, text, {"x": X}, {"x": X[:0]})


def test_a_sum_writes_over_nothing_that_onnxruntime_folds_or_passes_through(load):
    text = """
    g (float[3] x) => (float[5000] a, float[3] b, float[3] c, float[3] d, float[3] e)
    <int64[1] n = {5000}> {
        folded = ConstantOfShape <value = float[1] {1}> (n)
        same = Identity(x)
        one = Neg(x)
        twin = Neg(x)
        a = SUM(folded)
        b = SUM(same)
        c = SUM(one)
        d = SUM(twin)
        e = Abs(x)
    }"""
    check(load, text, {"x": X}, {"x": X})


@pytest.mark.parametrize(
    ("source", "fill", "extra", "ops"),
    [
        ("Softmax", "0", "Identity(x)", ["Softmax", "ThresholdedRelu", "Identity"]),
        ("Softmax", "0", "Cast <to = 1> (bad)", ["Softmax", "IsNaN", "ThresholdedRelu", "Cast"]),
        ("Softmax", "1", "Identity(x)", ["Softmax", "IsNaN", "Where", "Identity"]),
        ("LogSoftmax", "0", "Identity(x)", ["LogSoftmax", "IsNaN", "Where", "Identity"]),
    ],
)
def test_the_guard_after_a_softmax_takes_a_quicker_kernel(load, ranks, source, fill, extra, ops):
    text = f"""
    g (float[n, 3] x) => (float[n, 3] y, float[n, 3] z) <float fill = {{{fill}}}, float[n, 3] p> {{
        p = {source}(x)
        bad = IsNaN(p)
        y = Where(bad, fill, p)
        z = {extra}
    }}"""
    rows = [X, [-np.inf] * 3, [0, -np.inf, -100], [np.nan, 0, 1], [np.inf, 0, 1]]
    check(load, text, {"x": np.array(rows * 7, np.float32)})
    assert ranks.call(Probe.segments) == [[["x"], ops]]


def test_an_op_that_onnxruntime_lacks_is_bad_input(ranks, tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { y = mine.Odd(x) }")
    model.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    save_sharded(tmp_path / "out.onnx", model, Manifest(MESH), lambda weight, rank: [])
    with pytest.raises(InputError, match=r"onnxruntime cannot run this model: .*mine:Odd"):
        ranks.call(Probe.open, str(tmp_path / "out.onnx"))


def test_random_values_are_not_taken_for_sizes(load):
    run = load("""g (float[n] x) => (float[n] y) {
        s = Shape(x)
        like = ConstantOfShape(s)
        y = RandomUniformLike(like)
    }""")
    assert not np.array_equal(run(x=X), run(x=X))


def test_collectives_stand_inside_the_one_session(load, ranks):
    text = "g (float[n] x) => (float[n] y) { a = Neg(x) b = SUM(a) c = Add(b, x) y = SUM(c) }"
    check(load, text, {"x": X})
    assert [ops for _, ops in ranks.call(Probe.segments)] == [
        ["Neg", "AllReduce", "Add", "AllReduce"]
    ]


def test_a_collective_of_unknown_type_runs_between_two_sessions(ranks, tmp_path):
    text = f"g (float[n] x) => (float[n] y) {{ a = Neg(x) b = {SUM}(a) y = Add(b, x) }}"
    ranks.call(Probe.open, str(save_unweighted(tmp_path / "out.onnx", text)))
    y, ran = ranks.call(Probe.infer, {"x": X}, {}, {}, ["y"], {}, [])
    np.testing.assert_array_equal(y, -X)
    assert [sorted(live.keys() - {TOKEN}) for live in ran] == [
        ["a", "x"],
        ["a", "b", "x"],
        ["b", "x", "y"],
    ]


def test_a_transposed_matrix_times_a_vector_is_not_fused(load):
    run = load(
        "g (float[3, 2] w, float[3] x) => (float[2] y) { t = Transpose(w) y = MatMul(t, x) }"
    )
    w = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(run(w=w, x=X), [w.T @ X])


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ('Pad(t, pads, "", first)', lambda x: np.pad(x, [(0, 0), (1, 2)])),
        ('Resize <axes = [1, 0]> (t, "", scales)', lambda x: x.repeat(2, 0)),
        (
            "DequantizeLinear <axis = 1, block_size = 2> (t, steps)",
            lambda x: x * np.array([[1, 2], [3, 4], [5, 6], [7, 8]], "f").T.repeat(2, 0),
        ),
    ],
)
def test_no_transpose_is_moved_past_an_op_that_it_would_break(ranks, tmp_path, node, expected):
    model = parse(f"""g (int8[4, 4] x) => (float[a, b] y)
    <int64[2] pads = {{1, 2}}, int64[1] first = {{0}}, float[2] scales = {{2, 1}},
     float[4, 2] steps = {{1, 2, 3, 4, 5, 6, 7, 8}}> {{
        t = Transpose <perm = [1, 0]> (x)
        u = {node}
        v = Transpose <perm = [1, 0]> (u)
        y = Cast <to = 1> (v)
    }}""")
    model.opset_import[0].version = 21
    save_sharded(tmp_path / "out.onnx", model, Manifest(MESH), lambda weight, rank: [])
    ranks.call(Probe.open, str(tmp_path / "out.onnx"))
    x = np.arange(16, dtype=np.int8).reshape(4, 4)
    np.testing.assert_array_equal(
        ranks.call(Probe.infer, {"x": x}, {}, {}, ["y"], {}, [])[0], expected(x)
    )


def test_a_kept_cache_is_neither_gathered_nor_scattered(ranks, tmp_path):
    ranks.call(Probe.open, str(save_decoder(tmp_path / "out.onnx")))
    feed, names = decoder_feed([1, 2, 3]), ["y", "present"]
    ranks.call(Probe.infer, feed, {}, {"b": 3, "t": 2}, names, {"present": 0}, [])
    assert ranks.call(Probe.kept) == [[[2, 3, 64]], [[1, 3, 64]]]
    given, sizes = {"ids": feed["ids"]}, {"b": 3, "t": 3}
    *_, (fed,) = ranks.call(Probe.infer, given, {"past": 0}, sizes, names, {"present": 1}, [])
    assert "past_shard" in fed
    assert "past" not in fed
    ((_, nodes),) = ranks.call(Probe.segments)
    assert nodes.count("AllGather") == 2  # of the weight, and of y
    ranks.call(Probe.infer, feed, {}, {"b": 3, "t": 2}, names, {}, [0])
    assert ranks.call(Probe.kept) == [[[2, 4, 64]], [[1, 4, 64]]]


def test_weights_are_no_segments_inputs(ranks, tmp_path):
    ranks.call(Probe.open, str(save_decoder(tmp_path / "out.onnx")))
    inputs = {name for names, _ in ranks.call(Probe.segments) for name in names}
    assert "ids_shard" in inputs
    assert not {"table", "up"} & inputs
