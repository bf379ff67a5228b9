"""The forms of ops that the rules were written for. A node in another form counts as another op.

Before you extend a table here, check the op's rule, size rule, gradient and rewrites.
"""

from functools import cache
from typing import NamedTuple

import onnx
import onnx_ir as ir

from graphshard.graph.facts import all_nodes
from graphshard.graph.op import UNFAMILIAR, op_name
from graphshard.rules.custom import has_users_rule

# A version of one of ONNX's ops fixes its inputs, outputs and attributes.
NEWEST_VERSION = 29
_NEWEST_VERSION_OF = {"Gemm": 13}  # the next takes an A of any rank


class OpSignature(NamedTuple):
    inputs: int
    outputs: int
    attributes: str = ""


_EXPERTS = """activation_alpha activation_beta activation_type k normalize_routing_weights
    swiglu_fusion swiglu_limit swiglu_limit_after_activation use_sparse_mixer"""
_CONTRIB = {
    "Attention": OpSignature(
        7,
        2,
        """do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes
        rotary_embedding_dim scale unidirectional""",
    ),
    "BiasGelu": OpSignature(2, 1),
    "DynamicQuantizeLSTM": OpSignature(
        12,
        3,
        "activation_alpha activation_beta activations clip direction hidden_size input_forget",
    ),
    "DynamicQuantizeMatMul": OpSignature(5, 1),
    "EmbedLayerNormalization": OpSignature(9, 3, "epsilon mask_index_type"),
    "FastGelu": OpSignature(2, 1),
    "FusedMatMul": OpSignature(2, 1, "alpha transA transB transBatchA transBatchB"),
    "GatherBlockQuantized": OpSignature(4, 1, "bits block_size gather_axis quantize_axis"),
    "Gelu": OpSignature(1, 1),
    "GroupQueryAttention": OpSignature(
        17,
        4,
        """causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads
        local_window_size num_heads q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved
        scale sliding_window_cache smooth_softmax softcap v_quant_type""",
    ),
    "MatMulIntegerToFloat": OpSignature(7, 1),
    "MatMulNBits": OpSignature(6, 1, "K N accuracy_level bits block_size weight_prepacked"),
    "MoE": OpSignature(8, 1, _EXPERTS),
    # Its last two inputs make the cache a buffer for beam search.
    "MultiHeadAttention": OpSignature(8, 4, "mask_filter_value num_heads scale unidirectional"),
    "QAttention": OpSignature(
        9, 2, "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional"
    ),
    "QEmbedLayerNormalization": OpSignature(18, 2, "epsilon"),
    "QMoE": OpSignature(
        21,
        1,
        f"""{_EXPERTS} accuracy_level block_size expert_weight_bits fc1_expert_weight_bits
        fc2_expert_weight_bits fc3_expert_weight_bits quant_type weights_prepacked""",
    ),
    "QuickGelu": OpSignature(1, 1, "alpha"),
    "RotaryEmbedding": OpSignature(
        4, 1, "interleaved is_packed_batching num_heads rotary_embedding_dim scale"
    ),
    "SkipLayerNormalization": OpSignature(5, 4, "epsilon"),
    "SkipSimplifiedLayerNormalization": OpSignature(4, 4, "epsilon"),
}
# onnxruntime's own ops gain inputs, outputs and attributes without a new version.
RUNTIME_OPS = {
    "SimplifiedLayerNormalization": OpSignature(2, 2, "axis epsilon stash_type"),
    **{f"com.microsoft.{name}": signature for name, signature in _CONTRIB.items()},
}


def mark_unfamiliar(model: ir.Model) -> None:
    """Extend the `op_name` of each node in an unknown form, so that no table by name has it."""
    for node in all_nodes(model.graph):
        novelty = _novelty(node, model.opset_imports.get(node.domain, 1))
        if novelty and not has_users_rule(op_name(node)):
            node.meta[UNFAMILIAR] = f" {novelty}"


def _novelty(node: ir.Node, opset: int) -> str | None:
    known = RUNTIME_OPS.get(op_name(node))
    if known and node.domain and opset > 1:
        return f"at opset {opset}"
    if not known and not node.domain:
        if _is_newer(node.op_type, opset):
            return f"at opset {opset}"
        known = _standard_signature(node.op_type, opset)
    if not known:
        return None
    for name in node.attributes:
        # onnxruntime skips the names that start with two underscores.
        if name not in known.attributes.split() and not name.startswith("__"):
            return f"with the attribute {name!r}"
    if any(value is not None for value in node.inputs[known.inputs :]):
        return f"with more than {known.inputs} inputs"
    if any(value.name for value in node.outputs[known.outputs :]):
        return f"with more than {known.outputs} outputs"
    return None


@cache
def _is_newer(op_type: str, opset: int) -> bool:
    if opset > onnx.defs.onnx_opset_version():
        return True  # any op may have changed
    newest = _NEWEST_VERSION_OF.get(op_type, NEWEST_VERSION)
    exists = onnx.defs.has(op_type, opset)
    return exists and onnx.defs.get_schema(op_type, opset).since_version > newest


@cache
def _standard_signature(op_type: str, opset: int) -> OpSignature | None:
    if not onnx.defs.has(op_type, opset):
        return None
    schema = onnx.defs.get_schema(op_type, opset)
    return OpSignature(schema.max_input, schema.max_output, " ".join(schema.attributes))
