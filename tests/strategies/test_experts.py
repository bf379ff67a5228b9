"""Mixtures of experts under `tp`, in each form that exporters write."""

import numpy as np
import pytest

from graphshard.format import ops
from tests.harness import check, make_model

SIZES = [{"t": 9}, {"t": 1}]
ROUTER = """
    logits = MatMul(x, gate) p = Softmax(logits) top, chosen = TopK(p, two)
    total = ReduceSum(top, last) share = Div(top, total)"""
CONSTANTS = """int64[1] first = {0}, int64[1] last = {-1}, int64[1] one = {1}, int64[1] two = {2},
    int64[3] repeated = {-1, 2, 16}, int64[3] thrice = {1, 2, 1}, int64[3] rows = {-1, 1, 16}"""


def mixture(experts, weights, nodes, constants=""):
    declared = "".join(f", float{list(shape)} {name}" for name, shape in weights.items())
    text = f"""g (float[t,16] x, float[16,{experts}] gate{declared}) => (float[?,?] y)
        <{CONSTANTS}{constants}> {{ {ROUTER} {nodes} y = Add(x, mixed) }}"""
    return text, ["gate", *weights]


def gathered(experts, gather):
    """Each token's own matrices, with gate and up interleaved, and biases."""
    weights = {"up": (experts, 16, 96), "b": (experts, 1, 96), "down": (experts, 48, 16)}
    ids = "Reshape(chosen, last)" if gather == "Gather" else "Reshape(chosen, column)"
    nodes = f"""ids = {ids}
        single = Unsqueeze(x, one) both = Tile(single, thrice) tokens = Reshape(both, rows)
        w1 = {gather}(up, ids) b1 = {gather}(b, ids) w2 = {gather}(down, ids)
        product = MatMul(tokens, w1) packed = Add(product, b1)
        even = Slice(packed, first, end, last, two) odd = Slice(packed, one, end, last, two)
        soft = Sigmoid(even) hidden = Mul(soft, odd) out = MatMul(hidden, w2)
        each = Reshape(out, repeated) weight = Unsqueeze(share, last) weighted = Mul(each, weight)
        mixed = ReduceSum <keepdims = 0> (weighted, one)"""
    return mixture(experts, weights, nodes, ", int64[1] end = {96}, int64[2] column = {-1, 1}")


def dense(experts):
    """Every expert on every token."""
    weights = {"up": (experts, 16, 96), "down": (experts, 48, 16)}
    nodes = """shape = Shape(p) zeros = ConstantOfShape(shape)
        scores = ScatterElements <axis = 1> (zeros, chosen, share)
        packed = MatMul(x, up) g, u = Split <axis = -1, num_outputs = 2> (packed)
        soft = Sigmoid(g) hidden = Mul(soft, u) out = MatMul(hidden, down)
        flipped = Transpose(scores) weight = Unsqueeze(flipped, last) weighted = Mul(out, weight)
        mixed = ReduceSum <keepdims = 0> (weighted, first)"""
    return mixture(experts, weights, nodes)


SCATTERS = {
    "index_add": 'sum{n} = ScatterND <reduction = "add"> (sum{e}, at{e}, weighted{e})',
    "elements": """size{e} = Shape(weighted{e}) spread{e} = Expand(at{e}, size{e})
        same{e} = Expand(weighted{e}, size{e}) zeros{e} = ConstantOfShape(shape)
        term{e} = ScatterElements <reduction = "add"> (zeros{e}, spread{e}, same{e})
        sum{n} = Add(sum{e}, term{e})""",
    "in place": """old{e} = GatherND(sum{e}, at{e}) new{e} = Add(old{e}, weighted{e})
        sum{n} = ScatterND(sum{e}, at{e}, new{e})""",
}


def unrolled(experts, scatter, stacked=False):
    weights, nodes, constants = {}, "shape = Shape(x) sum0 = ConstantOfShape(shape)", ""
    for e in range(experts):
        constants += f", int64 id{e} = {{{e}}}"
        weights[f"bias{e}"] = (16,)
        if stacked:
            weights |= {"up": (experts, 48, 16), "down": (experts, 16, 48)}
            nodes += f" up{e} = Gather(up, id{e}) down{e} = Gather(down, id{e})"
        else:
            weights |= {f"up{e}": (48, 16), f"down{e}": (16, 48)}
        nodes += f"""
            hit{e} = Equal(chosen, id{e}) found{e} = NonZero(hit{e}) pairs{e} = Transpose(found{e})
            at{e} = Gather <axis = 1> (pairs{e}, first) x{e} = GatherND(x, at{e})
            wide{e} = Gemm <transB = 1> (x{e}, up{e}) hidden{e} = Relu(wide{e})
            out{e} = Gemm <transB = 1> (hidden{e}, down{e}, bias{e})
            own{e} = GatherND(share, pairs{e}) weight{e} = Unsqueeze(own{e}, last)
            weighted{e} = Mul(out{e}, weight{e}) {SCATTERS[scatter].format(e=e, n=e + 1)}"""
    return mixture(experts, weights, f"{nodes} mixed = Identity(sum{experts})", constants)


def check_split(text, weights, mesh="tp=2", most=0.56, **options):
    """One sum of the layer's result is all that travels."""
    sharded = check(text, mesh, weights=weights, sizes=SIZES, **options)
    assert (sharded.collectives, sharded.fallbacks) == (["AllReduce"], [])
    (carried,) = (ops.metadata(n)[ops.CARRIES] for n in sharded.nodes if n.op_type == "AllReduce")
    assert carried == "mixed"
    feed = make_model(text, weights, options.get("feed"), SIZES[0])[1]
    assert max(sharded.weight_share(), sharded.flop_share(feed)) <= most
    return sharded


@pytest.mark.parametrize("gather", ["Gather", "GatherND"])
def test_weights_that_tokens_gather_are_split_by_width(gather):
    assert check_split(*gathered(4, gather)).spec("down") == "[4, 48:tp, 16]"


@pytest.mark.parametrize(("experts", "spec"), [(4, "[4:tp, 48, 16]"), (3, "[3, 48:tp, 16]")])
def test_every_expert_on_every_token(experts, spec):
    assert check_split(*dense(experts)).spec("down") == spec


@pytest.mark.parametrize(
    ("scatter", "stacked"), [*((name, False) for name in SCATTERS), ("index_add", True)]
)
def test_unrolled_experts_share_one_sum(scatter, stacked):
    check_split(*unrolled(4, scatter, stacked), most=0.65)


def fused(op, attributes, experts, width, bits=0, block=0, points=False):
    """With SwiGLU and biases, and the inputs in the order of onnxruntime-genai's builder."""
    random, feed = np.random.default_rng(0), {}
    for name, rows, depth in ("up", 2 * width, 64), ("down", 64, width):
        blocks = [depth // block] if block else []
        if bits:
            feed[name] = random.integers(0, 256, (experts, rows, depth * bits // 8), np.uint8)
            feed[f"{name}_scales"] = random.random((experts, rows, *blocks)) / 2**bits
        else:
            feed[name] = random.standard_normal((experts, rows, depth)) / 4
        feed[f"{name}_bias"] = random.standard_normal((experts, rows))
    for name in ("up", "down") if points else ():
        *outer, last = feed[f"{name}_scales"].shape
        feed[f"{name}_points"] = random.integers(0, 256, (*outer, -(-last * bits // 8)), np.uint8)
    inputs = [*feed][:6] + ['""'] * 3 + [*feed][6:] if points else feed
    declared = "".join(
        f", {'uint8' if array.dtype == np.uint8 else 'float'}{list(array.shape)} {name}"
        for name, array in feed.items()
    )
    attributes += f", expert_weight_bits = {bits}" * bool(bits)
    attributes += f", block_size = {block}" * bool(block)
    text = f"""g (float[t,64] x, float[t,{experts}] logits{declared}) => (float[?,?] y) {{
        mixed = com.microsoft.{op} <k = 2, activation_type = "swiglu", swiglu_fusion = 1,
            activation_alpha = 1.702, activation_beta = 1.0, swiglu_limit = 7.0, {attributes}>
            (x, logits, {", ".join(inputs)})
        y = Add(x, mixed)
    }}"""
    return text, list(feed), feed


@pytest.mark.parametrize(("experts", "by"), [(4, "expert"), (3, "width")])
@pytest.mark.parametrize(
    ("bits", "block", "points"),
    [(0, 0, False), (4, 0, False), (4, 32, False), (4, 16, True), (8, 32, True), (8, 0, True)],
)
def test_fused_experts_are_split_the_evener_way(experts, by, bits, block, points):
    op, attributes = "QMoE" if bits else "MoE", "normalize_routing_weights = 1"
    text, weights, feed = fused(op, attributes, experts, 128, bits, block, points)
    sharded = check_split(text, weights, feed=feed)
    assert sharded.spec("up") == {"expert": "[4:tp, 256, ", "width": "[3, 256:tp, "}[by] + (
        f"{feed['up'].shape[2]}]"
    )


@pytest.mark.parametrize("routing", ["normalize_routing_weights = 0", "use_sparse_mixer = 1"])
def test_routing_that_only_the_kernel_knows_leaves_the_width(routing):
    text, weights, feed = fused("QMoE", routing, 8, 64, 4, 16)
    assert check_split(text, weights, feed=feed).spec("down") == "[8, 64, 32:tp]"


@pytest.mark.parametrize(("mesh", "down"), [("a=2,b=2", "a,_,b"), ("b=3", "_,_,b")])
def test_a_plan_may_split_experts_and_width_and_leave_a_rank_nothing(mesh, down):
    text, weights, feed = fused("MoE", "normalize_routing_weights = 0", 3, 2)
    sharded = check(text, mesh, f"down={down}", weights=weights, feed=feed, sizes=SIZES)
    assert sharded.collectives == ["AllReduce"]
