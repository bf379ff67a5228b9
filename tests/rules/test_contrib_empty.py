"""A rank whose weights are empty, beside a batch that is split at run time.

No constant then tells onnxruntime that the kernel never runs, so it must at least load.
"""

import numpy as np
import pytest

from tests.harness import assert_same, make_model, run_stock, shard

_BLOCKS = "uint8[2, 2, 8] w, float[2, 2] s, float[2] b"
_PRODUCT = 'MatMulNBits<K = 32, N = 2, block_size = 16>(a, w, s, "", "", b)'
LAYERS = [
    ("float[32, 24] w, float[24] b", "Attention<num_heads = 2>(a, w, b)", "w=_,x"),
    ("float[96] b", "MultiHeadAttention<num_heads = 2>(a, a, a, b)", "b=x"),
    (_BLOCKS, _PRODUCT, "w=colwise"),
    (_BLOCKS, _PRODUCT, "w=rowwise"),
    (
        "int64[n, 3] ids, uint8[2, 8] w, float[2, 1] s",
        "GatherBlockQuantized<block_size = 16>(w, ids, s)",
        "w=x,_",
    ),
    (
        "float[rows, 2] logits, float[2, 4, 32] w, float[2, 32, 4] v",
        'MoE<k = 2>(a, logits, w, "", v)',
        "w=x,_,_",
    ),
    (
        "float[rows, 2] logits, uint8[2, 64, 16] w, float[2, 64] s, uint8[2, 32, 16] v, "
        "float[2, 32] b",
        'QMoE<k = 1, activation_type = "swiglu", swiglu_fusion = 1, normalize_routing_weights = 1>'
        '(a, logits, w, s, "", v, b)',
        "w=x,_,_",
    ),
]


@pytest.mark.parametrize(("inputs", "node", "entry"), LAYERS, ids=lambda text: text[:12])
def test_two_units_over_three_ranks(inputs, node, entry):
    text = f"g (float[n, 3, 32] a, {inputs}) => (float[] y) {{ y = com.microsoft.{node} }}"
    given = {"ids": np.array([[0, 1, 0]])} if "ids" in inputs else {}
    model, feed = make_model(text, "w s v b", given, {"n": 1, "rows": 3})
    sharded = shard(model, "dp=2,x=3", entry, strict=True)
    assert_same(sharded.run_unrolled(feed), run_stock(model, feed))
