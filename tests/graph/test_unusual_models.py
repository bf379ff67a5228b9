"""What stock onnxruntime runs, graphshard runs. What it refuses gets its message."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import graphshard
from graphshard.format import ops
from tests.harness import assert_same, check, make_model, run_stock, shard

PRODUCT = "g (float[n,4] x) => (float[n,4] y) { y = MatMul (x, w) }"


def same(model, feed, mesh="dp=2", *entries):
    expected = run_stock(model, feed)
    sharded = shard(model, mesh, *entries)
    assert_same(sharded.run_unrolled(feed), expected)
    return sharded


def sparse(array, by_coordinates=False):
    indices = np.argwhere(array) if by_coordinates else np.flatnonzero(array)
    values = numpy_helper.from_array(array[array != 0], "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), array.shape)


@pytest.mark.parametrize("as_node", [False, True])
@pytest.mark.parametrize(("diagonal", "by_coordinates"), [(1, False), (1, True), (9, False)])
def test_a_sparse_weight_is_split_like_any(as_node, diagonal, by_coordinates):
    model, feed = make_model(PRODUCT, sizes={"n": 3})
    weight = sparse(np.eye(4, k=diagonal, dtype=np.float32), by_coordinates)
    if as_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=weight))
    else:
        model.graph.sparse_initializer.append(weight)
    assert same(model, feed, "x=2", "w=_,x").spec("w")


@pytest.mark.parametrize(("dims", "message"), [([2, 2], "not valid"), ([2**20] * 2, "limit")])
def test_a_bad_sparse_weight(dims, message):
    model, _ = make_model(PRODUCT, sizes={"n": 3})
    model.graph.sparse_initializer.append(sparse(np.eye(4, dtype=np.float32)))
    model.graph.sparse_initializer[0].dims[:] = dims
    with pytest.raises(graphshard.InputError, match=f"sparse.*{message}"):
        shard(model, "dp=2")


@pytest.mark.parametrize("kinds", ["node node", "node initializer", "initializer initializer"])
def test_the_last_definition_of_a_constant_counts(kinds):
    model, feed = make_model(PRODUCT, sizes={"n": 3})
    for number, kind in enumerate(kinds.split(), start=1):
        tensor = numpy_helper.from_array(np.full((4, 4), number, np.float32), "w")
        if kind == "node":
            model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
        else:
            model.graph.initializer.append(tensor)
    same(model, feed)


def search_model(op, attributes, inputs):
    """A one-layer decoder inside one of onnxruntime's generation ops, which reads its names."""
    text = f"""g (int32[n,3] input_ids, float[20,16] table, float[12,16] places, float[16,48] qkv,
        float[48] bias, float[16,20] head) => (tokens)
    <int32[1] longest = {{8}}, int32[1] one = {{1}}, int32[1] beams = {{2}}, float[1] penalty = {{1}}> {{
        ids = Abs (input_ids)
        tokens = com.microsoft.{op} <eos_token_id = 19, pad_token_id = 19, {attributes} decoder = d
            (int32[b,s] input_ids, int32[b,s] position_ids, int32[b,t] attention_mask,
             float[2,b,2,p,8] past_0) => (float[b,s,20] logits, float[2,b,2,t,8] present_0) {{
            word = Gather (table, input_ids)
            place = Gather (places, position_ids)
            x = Add (word, place)
            mixed, present_0 = com.microsoft.Attention <num_heads = 2, unidirectional = 1>
                (x, qkv, bias, attention_mask, past_0)
            soft = Softmax <axis = 2> (mixed)
            logits = MatMul (soft, head)
        }}> (ids, longest {inputs})
    }}"""
    feed = {"input_ids": [[1, 2, 3], [4, 5, 6], [7, 8, 9]]}
    return make_model(text, "table places qkv bias head", feed, opset=12)


@pytest.mark.parametrize(
    ("op", "attributes", "inputs", "mesh"),
    [
        ("GreedySearch", "", "", "dp=2"),
        ("GreedySearch", "", "", "fsdp=2"),
        ("BeamSearch", "", ", one, beams, one, penalty, penalty", "tp=2"),
        ("Sampling", "top_p = 0.9,", "", "dp=2"),
    ],
)
def test_generation_ops(op, attributes, inputs, mesh):
    sharded = same(*search_model(op, attributes, inputs), mesh)
    assert set(sharded.fallbacks) <= {f"com.microsoft.{op}", op}


def test_beam_search_over_an_encoder_and_a_decoder_that_hold_weights_and_share_names():
    cache = "float[b,2,{},4]".format
    kinds = [f"{part}_{kind}_0" for kind in ("self", "cross") for part in ("key", "value")]
    text = f"""g (int32[n,3] input_ids) => (tokens) <int32[1] longest = {{6}}, int32[1] one = {{1}},
        int32[1] beams = {{2}}, float[1] penalty = {{1}}> {{
        tokens = com.microsoft.BeamSearch <eos_token_id = 39, pad_token_id = 0, model_type = 1,
            decoder_start_token_id = 1,
        encoder = e (int32[b,s] encoder_input_ids, int32[b,s] encoder_attention_mask)
            => ({cache("s")} present_key_cross_0, {cache("s")} present_value_cross_0)
            <int64[4] heads = {{0, 2, -1, 4}}> {{
            x = Gather (table, encoder_input_ids)
            present_key_cross_0 = Reshape (x, heads)
            present_value_cross_0 = Neg (present_key_cross_0)
        }},
        decoder = d (int32[b,1] input_ids, int32[b,s] encoder_attention_mask,
            {", ".join(f"{cache('p' if 'self' in k else 's')} past_{k}" for k in kinds)})
            => (float[b,1,40] logits, {cache("t")} present_key_self_0,
                {cache("t")} present_value_self_0)
            <int64[4] heads = {{0, 2, 1, 4}}, int64[3] flat = {{0, 1, 8}}> {{
            x = Gather (table, input_ids)
            new = Reshape (x, heads)
            present_key_self_0 = Concat <axis = 2> (past_key_self_0, new)
            present_value_self_0 = Concat <axis = 2> (past_value_self_0, new)
            all = Concat <axis = 2> (present_key_self_0, past_value_cross_0)
            mean = ReduceMean <axes = [2]> (all)
            hidden = Reshape (mean, flat)
            logits = Einsum <equation = "bsh,vh->bsv"> (hidden, table)
        }}> (input_ids, longest, one, beams, one, penalty, penalty)
    }}"""
    model, feed = make_model(text, feed={"input_ids": [[2, 3, 4], [5, 6, 7]]}, opset=14)
    for seed, graph in enumerate(ops.subgraphs(model.graph.node[0])):
        table = np.random.default_rng(seed).standard_normal((40, 8), np.float32)
        graph.initializer.append(numpy_helper.from_array(table, "table"))
    same(model, feed, "fsdp=2")


def test_positions_cut_by_sizes_that_passed_through_floats():
    text = """g (float[n,t] x, float[1,32] table) => (y)
    <int64[2] origin = {0, 0}, float[2] limits = {1, 32}> {
        shape = Shape (x)
        real = Cast <to = 1> (shape)
        least = Min (real, limits)
        ends = Cast <to = 7> (least)
        row = Slice (table, origin, ends)
        positions = Expand (row, shape)
        y = Add (x, positions)
    }"""
    sharded = check(text, "dp=2", weights="table", sizes=[{"n": 4, "t": 6}, {"n": 1, "t": 1}])
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])


@pytest.mark.parametrize("rows", [1, 3])
def test_a_computed_size_may_broadcast_against_the_batch(rows):
    text = """g (float[n,4] x, float[8,4] table, int64[1] rows) => (y) <int64[1] zero = {0}> {
        part = Slice (table, zero, rows)
        y = Add (x, part)
    }"""
    check(text, "dp=2", weights="table", feed={"rows": [rows]}, sizes={"n": 3})


def of_hidden_rank(body, constants=""):
    """A graph with `v`, a copy of `x` whose shape graphshard can tell and onnxruntime cannot."""
    return f"""g (float[n,32] x) => (y) <int64[1] first = {{0}}, int64[1] two = {{2}} {constants}> {{
        shape = Shape (x)
        batch = Gather (shape, first)
        nothing = Sub (batch, batch)
        sizes = Slice (shape, nothing, two)
        v = Reshape (x, sizes)
        {body}
    }}"""


def test_a_short_time_fourier_transform_of_a_signal_of_rank_2():
    text = of_hidden_rank('y = STFT (v, step, "", frame)', ", int64 step = {4}, int64 frame = {8}")
    sharded = check(text, "dp=2", sizes={"n": 3})
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])


@pytest.mark.parametrize(
    ("node", "constant"),
    [
        ("Transpose <perm = [0, 2, 1]> (v)", ""),
        ("Squeeze (v, c)", ", int64[1] c = {1}"),
        ("Reshape (v, c)", ", int64[3] c = {0, 0, 0}"),
        ("Add (v, c)", ", float[3] c = {1, 2, 3}"),
    ],
)
def test_onnxruntime_still_loads_a_bad_node_in_a_branch_that_never_runs(node, constant):
    body = f"""never = Equal (nothing, two)
        y = If (never) <then_branch = t () => (p) {{ p = {node} }},
                        else_branch = e () => (q) {{ q = Neg (v) }}>"""
    check(of_hidden_rank(body, constant), "dp=2", sizes={"n": 3})


def test_a_node_that_inference_rejects_runs_whole():
    body = "joined = Concat <axis = 0> (v, empty) y = Neg (joined)"
    sharded = check(of_hidden_rank(body, ", float[0,5] empty = {}"), "dp=2", sizes={"n": 3})
    assert "runs whole: node 'Concat'" in sharded.warnings[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MatMul (x, x)", "Incompatible dimensions"),
        ("i = Shape (x) y = Add (x, i)", "bound to different types"),
        ("y = Relu <steep = 1> (x)", "steep"),
        ("y = Frobnicate (x)", "Frobnicate"),
        ("y = Resize (x)", "Resize"),
        ("y = Affine (x)", "Affine"),
    ],
)
def test_an_invalid_model_gets_onnxruntimes_message(body, message):
    model, _ = make_model(f"g (float[3,4] x) => (y) {{ {body} }}", opset=10)
    with pytest.raises(graphshard.InputError, match=f"(?s)onnxruntime refuses it.*{message}"):
        shard(model, "dp=2")


@pytest.mark.parametrize(
    ("outputs", "declared", "body"),
    [
        ("float[1,4] y", {}, "y = com.microsoft.Trilu (x)"),
        ("float[n] y", {}, "y = com.microsoft.Trilu (x)"),
        ("y", {"g": [1, 4]}, "g = com.microsoft.Trilu (x) y = Neg (g)"),
        ("y", {"h": [1, 4], "g": [4]}, "h = Relu (x) g = Squeeze (h) y = Neg (g)"),
    ],
)
def test_shapes_that_are_declared_wrongly(outputs, declared, body):
    model, feed = make_model(f"g (float[n,4] x) => ({outputs}) {{ {body} }}", sizes={"n": 3})
    model.graph.value_info.extend(
        helper.make_tensor_value_info(n, 1, s) for n, s in declared.items()
    )
    same(model, feed)


def test_the_last_import_of_an_opset_counts():
    text = "g (float[3,4] x) => (y) { y = Softmax <axis = 0> (x) }"
    model, feed = make_model(text, opset=11)
    model.opset_import[0].domain = "ai.onnx"
    model.opset_import.add(domain="", version=13)
    same(model, feed)


def test_a_declared_size_that_is_relied_on_is_checked():
    text = "g (float[n,4] x) => (y) <float[n,2] g> { g = com.microsoft.Trilu (x) y = Neg (g) }"
    model, feed = make_model(text, sizes={"n": 3})
    with pytest.raises(Exception, match="requires that dimension 1 of 'g' equals 2"):
        shard(model, "dp=2").run_unrolled(feed)


def test_the_planner_hears_of_an_invalid_model_too(tmp_path):
    model, _ = make_model("g (float[3,4] x) => (y) { y = MatMul (x, x) }")
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(graphshard.InputError, match="onnxruntime refuses it"):
        graphshard.rewrite(tmp_path / "in.onnx", tmp_path / "out.onnx", ranks=2)
