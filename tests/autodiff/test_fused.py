"""onnxruntime's fused ops: each definition gives the kernel's values, and torch's gradients."""

import numpy as np
import pytest
import torch

from graphshard.autodiff.backward import DEFINITIONS, BackwardBuilder
from graphshard.errors import InputError
from graphshard.graph.op import Op, op_name
from graphshard.graph.program import replace_value
from graphshard.graph.publish import publish
from tests.autodiff.gradients import check_gradients, prepare, with_gradients
from tests.harness import assert_same, make_model, run_stock

F = torch.nn.functional
SIZES = {"n": 3, "m": 5, "k": 4}


def by_definition(model):
    """The model with its last node's first result computed by that op's definition."""
    manager = prepare(model)
    program = manager.context.program
    node = program.graph.outputs[0].producer()
    b = BackwardBuilder(program, node)
    replace_value(node.outputs[0], b.Identity(DEFINITIONS[op_name(node)](b, Op(node))[0]))
    manager.run()
    assert node not in list(program.graph)
    del program.model.opset_imports["ai.graphshard"]
    return publish(program, [])


def build(inputs, body, feed):
    text = f"model ({inputs}) => (float[] y) {{ {body} }}"
    model, arrays = make_model(text, feed=feed, sizes=SIZES)
    return model, {value.name: arrays[value.name] for value in model.graph.input}


def check(inputs, body, function, feed=None, wrt=None):
    model, arrays = build(inputs, body, feed)
    assert_same(run_stock(by_definition(model), arrays), run_stock(model, arrays))
    check_gradients(inputs, body, function, feed=feed, wrt=wrt)


def heads(x, count):
    return x if x.ndim == 4 else x.unflatten(-1, (count, -1)).transpose(1, 2)


def rotate(x, cos, sin, interleaved):
    turned, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = [a * cos - b * sin, a * sin + b * cos]
    return torch.cat([*([torch.stack(pair, -1).flatten(-2)] if interleaved else pair), rest], -1)


def attention(q, k, v, seen, *, bias=0, scale=None, softcap=0, sink=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = (scores + bias).masked_fill(~seen, -1e30)
    if sink is not None:
        scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]] * seen
    return (weights @ v).transpose(1, 2).flatten(2)


ROTARY = {"cos": "float[9,8]", "sin": "float[9,8]"}
GROUPED_INPUTS = "q key v past_key past_value last total cos sin at bias sink ks vs qn kn counts"
GROUPED_FEED = {"last": [4, 0, 2], "total": 5, "at": [[2, 3, 4, 5, 6]] * 3, "counts": [5, 1, 3]}


def grouped(more, attributes):
    """The inputs, the node, and the same in torch. `more` has the types of optional inputs."""
    types = {"q": "float[n,m,64]" if "key" in more else "float[n,m,128]"}
    types |= {"last": "int32[n]", "total": "int32", **more}
    operands = ", ".join(name if name in types else "" for name in GROUPED_INPUTS.split())
    listed = {"num_heads": 4, "kv_num_heads": 2, **attributes}
    spelled = ", ".join(f"{name} = {value}" for name, value in listed.items())

    def function(*tensors):
        t = dict(zip(types, tensors, strict=True))
        q, k, v = (t["q"], t["key"], t["v"]) if "key" in t else t["q"].split([64, 32, 32], -1)
        q, k, v = heads(q, 4), heads(k, 2), heads(v, 2)
        if "qn" in t:
            q, k = F.rms_norm(q, [16], t["qn"], 0.5), F.rms_norm(k, [16], t["kn"], 0.1)
        if "cos" in t:
            at = t["at"][:, None] if "at" in t else torch.arange(5)
            angles = t["cos"][at], t["sin"][at], attributes.get("rotary_interleaved")
            q, k = rotate(q, *angles), rotate(k, *angles)
        behind = torch.arange(5)[:, None] - torch.arange(5)
        seen = torch.arange(5) <= t["last"][:, None, None, None]
        seen = seen & (behind < attributes.get("local_window_size", 5))
        seen = seen & (behind >= 0) if attributes.get("causal", 1) else seen
        sink = t.get("sink", torch.zeros(4) if "smooth_softmax" in attributes else None)
        options = {name: attributes.get(name) for name in ("scale", "softcap")}
        return attention(q, k, v, seen, bias=t.get("bias", 0), sink=sink, **options)

    inputs = ", ".join(f"{kind} {name}" for name, kind in types.items())
    node = f"y = com.microsoft.GroupQueryAttention <{spelled}> ({operands.rstrip(', ')})"
    return inputs, node, function


@pytest.mark.parametrize(
    ("more", "attributes"),
    [
        ({}, {"causal": 0}),
        ({"key": "float[n,m,32]", "v": "float[n,m,32]", **ROTARY}, {"do_rotary": 1, "scale": 0.3}),
        ({**ROTARY, "at": "int64[n,m]"}, {"do_rotary": 1, "rotary_interleaved": 1}),
        ({"bias": "float[n,1,m,m]"}, {"softcap": 1.5, "local_window_size": 2}),
        ({"bias": "float[1,4,m,m]", "sink": "float[4]"}, {"local_window_size": 3}),
        ({}, {"smooth_softmax": 1}),
    ],
)
def test_group_query_attention_with_padded_rows(more, attributes):
    wrt = [name for name in ("q", *more) if name not in ("cos", "sin", "at")]
    # Past a window, the kernels disagree on padded queries, so training takes no labels there.
    whole_rows = {"last": [4, 4, 4]} if "local_window_size" in attributes else {}
    check(*grouped(more, attributes), GROUPED_FEED | whole_rows, wrt)


def test_group_query_attention_turns_only_part_of_a_wide_head():
    def function(x, last, total, cos, sin):
        q, k, v = x[:, None].chunk(3, -1)
        q, k = (rotate(each, cos[:5], sin[:5], False) for each in (q, k))
        return attention(q, k, v, torch.ones(5, 5).tril().bool())

    check(
        "float[n,m,96] x, int32[n] last, int32 total, float[9,8] cos, float[9,8] sin",
        "y = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1, do_rotary = 1>"
        "(x, , , , , last, total, cos, sin)",
        function,
        {"last": [4, 4, 4], "total": 5},
        ["x"],
    )


def test_the_norms_of_queries_and_keys_for_which_a_cpu_has_no_kernel():
    more = {**ROTARY, "qn": "float[16]", "kn": "float[16]"}
    attributes = {"do_rotary": 1, "q_norm_epsilon": 0.5, "qk_norm_epsilon": 0.1}
    inputs, body, function = grouped(more, attributes)
    model, arrays = build(inputs, body, GROUPED_FEED)
    expected = function(*map(torch.tensor, arrays.values())).numpy()
    assert_same(run_stock(by_definition(model), arrays), {"y": expected})


@pytest.mark.parametrize(
    ("more", "attributes", "cause"),
    [
        ({"past_key": "float[n,2,k,16]", "past_value": "float[n,2,k,16]"}, {}, "past_key"),
        ({"counts": "int32[n]"}, {}, "query_seqlens"),
        ({}, {"k_quant_type": '"PER_TENSOR"'}, "k_quant_type"),
        ({}, {"sliding_window_cache": 1}, "sliding_window_cache"),
        (ROTARY, {"do_rotary": 1}, "angles are trained"),
    ],
)
def test_other_forms_are_refused_by_name(more, attributes, cause):
    inputs, body, _ = grouped(more, attributes)
    model, _ = build(inputs, body, GROUPED_FEED)
    with pytest.raises(InputError, match=f"no gradient for .*{cause}"):
        with_gradients(model, ["q", *{"cos"}.intersection(more)])


FLAGS = np.array([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0], [1, 1, 0, 0, 0]])
PLACES = np.arange(5)
# A mask's shape and contents, and the keys that it leaves.
MASKS = {
    "lengths": ("n", [5, 1, 3], np.array([[5], [1], [3]]) > PLACES),
    "ends and starts": ("6", [5, 4, 3, 0, 1, 2], [[1] * 5, [0, 1, 1, 1, 0], [0, 0, 1, 0, 0]]),
    "with offsets": ("11", [5, 1, 3, *[0, 5, 10, 15] * 2], np.array([[5], [1], [3]]) > PLACES),
    "flags": ("n,m", FLAGS, FLAGS),
    "flags by query": ("n,m,m", FLAGS[:, None] * np.tri(5), FLAGS[:, None] * np.tri(5)),
    "dummy": ("n,1", [[1], [0], [1]], np.ones((3, 5))),
}


@pytest.mark.parametrize("kind", MASKS)
def test_attention_with_its_projection(kind):
    shape, mask, seen = MASKS[kind]
    causal = kind == "flags"

    def function(x, w, shift, _, bias):
        q, k, v = (heads(part, 2) for part in (x @ w + shift).split([4, 4, 6], -1))
        visible = torch.tensor(np.array(seen)).reshape(3, 1, -1, 5) * torch.ones(5, 5)
        return attention(q, k, v, (visible.tril() if causal else visible).bool(), bias=bias)

    n = "n" if "n" in shape else 3
    check(
        f"float[{n},m,4] x, float[4,14] w, float[14] shift, int32[{shape}] mask, float[1,2,m,m] b",
        "y = com.microsoft.Attention <num_heads = 2, qkv_hidden_sizes = [4, 4, 6], "
        f"unidirectional = {int(causal)}> (x, w, shift, mask, , b)",
        function,
        {"mask": mask},
    )


def test_attention_after_a_past():
    def function(x, w, shift, past):
        q, k, v = (heads(part, 2) for part in (x @ w + shift).chunk(3, -1))
        k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        return attention(q, k, v, torch.ones(5, 9).tril(4).bool(), scale=0.2)

    check(
        "float[n,m,4] x, float[4,12] w, float[12] shift, float[2,n,2,k,2] past",
        "y, z = com.microsoft.Attention <num_heads = 2, unidirectional = 1, scale = 0.2>"
        "(x, w, shift, , past)",
        function,
    )


@pytest.mark.parametrize("by_head", [False, True])
def test_multi_head_attention_across_two_sequences(by_head):
    def function(q, k, v, shift, mask):
        shifts = shift.split([4, 4, 4 if by_head else 6])
        k, v = (k, v) if by_head else (k + shifts[1], v + shifts[2])
        parts = (heads(x, 2) for x in (q + shifts[0], k, v))
        return attention(*parts, torch.tensor(True), bias=-2.0 * (1 - mask[:, None, None]))

    others = (
        "float[n,2,k,2] key, float[n,2,k,2] v" if by_head else "float[n,k,4] key, float[n,k,6] v"
    )
    check(
        f"float[n,m,4] q, {others}, float[{12 if by_head else 14}] shift, int32[n,k] mask",
        "y = com.microsoft.MultiHeadAttention <num_heads = 2, mask_filter_value = -2.0>"
        "(q, key, v, shift, mask)",
        function,
        {"mask": FLAGS[:, :4]},
    )


def test_causal_multi_head_attention_after_a_past():
    def function(q, k, v, bias, past_k, past_v):
        k, v = torch.cat([past_k, heads(k, 2)], 2), torch.cat([past_v, heads(v, 2)], 2)
        return attention(heads(q, 2), k, v, torch.ones(5, 9).tril(4).bool(), bias=bias)

    check(
        "float[n,5,4] q, float[n,5,4] key, float[n,5,4] v, float[n,1,5,9] bias, "
        "float[n,2,4,2] a, float[n,2,4,2] b",
        "y, c, d = com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1>"
        "(q, key, v, , , bias, a, b)",
        function,
    )


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    def function(x, at, cos, sin):
        turned = rotate(heads(x, 2), cos[at][:, None], sin[at][:, None], interleaved)
        return turned.transpose(1, 2).flatten(2)

    check_gradients(
        "float[n,m,12] x, int64[n,m] at, float[15,2] cos, float[15,2] sin",
        "y = com.microsoft.RotaryEmbedding <num_heads = 2, rotary_embedding_dim = 4, "
        f"interleaved = {interleaved}> (x, at, cos, sin)",
        function,
        feed={"at": np.arange(15).reshape(3, 5)},
        wrt=["x"],
    )


@pytest.mark.parametrize("gives_sum", [False, True])
@pytest.mark.parametrize("simplified", [False, True])
def test_skip_layer_normalization(simplified, gives_sum):
    def function(x, skip, gain, bias, shift=None):
        total = x + skip + bias
        norm = F.rms_norm if simplified else F.layer_norm
        y = norm(total, [6], gain, eps=0.1) + (0 if simplified else shift)
        return [y, total][: 1 + gives_sum]

    op = f"com.microsoft.Skip{'Simplified' * simplified}LayerNormalization <epsilon = 0.1>"
    shift = "" if simplified else "shift, "
    check_gradients(
        "float[n,m,6] x, float[1,m,6] skip, float[6] gain, float[6] bias"
        + ("" if simplified else ", float[6] shift"),
        f"y{', , , z' * gives_sum} = {op} (x, skip, gain, {shift}bias)",
        function,
        outputs="y,z" if gives_sum else "y",
    )


@pytest.mark.parametrize("positioned", [False, True])
def test_embed_layer_normalization(positioned):
    def function(ids, kinds, words, places, segments, gain, shift, at):
        total = words[ids] + (places[at] if positioned else places[:5]) + segments[kinds]
        return F.layer_norm(total, [4], gain, shift, 0.1)

    check(
        "int32[n,m] ids, int32[n,m] kinds, float[7,4] words, float[6,4] places, "
        "float[2,4] segments, float[4] gain, float[4] shift, int32[1,m] at",
        "y, counts = com.microsoft.EmbedLayerNormalization <epsilon = 0.1>"
        f"(ids, kinds, words, places, segments, gain, shift{', , at' * positioned})",
        function,
        {"ids": np.arange(15).reshape(3, 5) % 7, "kinds": FLAGS, "at": [[5, 1, 1, 0, 2]]},
    )


@pytest.mark.parametrize(
    ("node", "function"),
    [
        ("Gelu (x)", lambda x, bias: F.gelu(x)),
        ("BiasGelu (x, bias)", lambda x, bias: F.gelu(x + bias)),
        ("FastGelu (x)", lambda x, bias: F.gelu(x, approximate="tanh")),
        ("FastGelu (x, bias)", lambda x, bias: F.gelu(x + bias, approximate="tanh")),
        ("QuickGelu (x)", lambda x, bias: x * torch.sigmoid(1.702 * x)),
        ("QuickGelu <alpha = 1.0> (x)", lambda x, bias: F.silu(x)),
    ],
)
def test_activations(node, function):
    check_gradients("float[n,m,6] x, float[6] bias", f"y = com.microsoft.{node}", function)


@pytest.mark.parametrize(
    ("inputs", "attributes", "function"),
    [
        ("float[n,m,k] a, float[2,k] b", "transB = 1, alpha = 0.5", lambda a, b: a @ b.T / 2),
        (
            "float[k,n,m] a, float[k,n,2] b",
            "transA = 1, transBatchA = 1, transBatchB = 1",
            lambda a, b: a.permute(1, 2, 0) @ b.transpose(0, 1),
        ),
    ],
)
def test_fused_matmul(inputs, attributes, function):
    check(inputs, f"y = com.microsoft.FusedMatMul <{attributes}> (a, b)", function)
