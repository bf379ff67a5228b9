"""A tiny random model of a transformers model type, from its default config."""

import copy
import itertools
import re
from typing import Any

import torch
import transformers

from graphshard.exporting.tasks import TASKS

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

MAX_PARAMETERS = 20_000_000
WIDTH, HEADS, VOCABULARY = 64, 4, 128
# The first pattern that matches a setting gives its new size, or that of each in its list.
_SIZES = {
    r"(.*_)?(key_value|kv)_heads": 2,
    r"(?!d(im)?_head|.*(prediction|layers)).*heads?|num_heads_.*": HEADS,
    r"(qk_(rope|nope)_head|rotary)_dim": 8,
    r"(.*_)?(head_dim|d_head|dim_head)|d_kv|kv_channels|attention_head_size|.*lora_rank": 16,
    r"(.*_)?(intermediate|ffn|ffn_hidden|ff|mlp)_(size|dim)(_mlp)?|d_ff|dff|[dn]_inner": 128,
    r"(.*_)?(hidden|embed|embedding|projection|proj|feature|emb)_(size|dim)s?|d_model|n_embd|dim"
    r"|conv_dim|d_embed|lru_width|intra_bottleneck_size": WIDTH,
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_(k|topk)|top_k_experts": 2,
    r"n_group|topk_group|depths?|first_k_dense_replace": 1,
    r"(.*_)?(position_embeddings|positions)|max_seq_len": 64,
    # Between the length of the export's example and that of the inputs it is tried on.
    r"sliding_window(_size)?|attention_chunk_size|(mamba_)?chunk_size": 4,
    r"(.*_)?d_state|state_size": 8,
    r"num_queries|num_conv_pos_embeddings": 16,
}
_LAYERS = re.compile(r"(num|n)_(\w+_)?layers?|(en|de)coder_layers")
_TOKEN = re.compile(r".*(token_id|token_index|_index|_id)")


def model_classes() -> dict[str, str]:
    """For each type that an Auto class has a head for, the class of its first task."""
    found: dict[str, str] = {}
    for task in TASKS[:-1]:
        mapping = getattr(transformers, f"AutoModel{task.head}")._model_mapping
        for kind, names in mapping._model_mapping.items():
            name = names if isinstance(names, str) else names[0]
            if kind not in found or name.endswith("ForConditionalGeneration"):
                found[kind] = name
            elif task.head == "ForMaskedLM" and found[kind].endswith(("CausalLM", "LMHeadModel")):
                found[kind] = name  # an encoder that can also decode
    return found


def tiny_model(class_name: str) -> Any:
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**_tiny_settings(model_class.config_class()))
    with torch.device("meta"):
        if (count := model_class(copy.deepcopy(config)).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = model_class(config).eval()
    for parameter in model.parameters():  # zeros and ones would hide mistakes
        if parameter.is_floating_point():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def _tiny_settings(config: Any) -> dict[str, Any]:
    settings = {name: x for name, x in vars(config).items() if not name.startswith("_")}
    depth = next((x for n, x in settings.items() if _LAYERS.fullmatch(n) and x), None)
    per_layer = {n: x for n, x in settings.items() if isinstance(x, list) and len(x) == depth}
    if any(isinstance(settings.get(name), list) for name in ("depths", "hidden_sizes")):
        per_layer = {}  # its lists go by stage
    rows = list(map(str, zip(*per_layer.values(), strict=True)))
    kept = [rows.index(row) for row in dict.fromkeys(rows)][:2] or [0]
    dense = settings.get("first_k_dense_replace")
    changes: dict[str, Any] = {name: [x[at] for at in kept] for name, x in per_layer.items()}
    tokens = itertools.count(VOCABULARY - 1, -1)
    for name, value in (settings | changes).items():
        size = next((size for p, size in _SIZES.items() if re.fullmatch(p, name)), None)
        if isinstance(value, transformers.PretrainedConfig):
            changes[name] = type(value)(**_tiny_settings(value))
        elif isinstance(value, list | tuple) and size and all(type(x) is int for x in value):
            changes[name] = [size] * len(value)
        elif isinstance(value, list) and name == "eos_token_id":
            changes[name] = 2
        elif value is None and name in ("head_dim", "num_experts_per_tok"):
            changes[name] = size
        elif type(value) is not int:
            continue
        elif _LAYERS.fullmatch(name) and not ("conv" in name or "feat" in name):
            changes[name] = min(value, 2 if dense and not per_layer else len(kept))
        elif size and name != "type_vocab_size":
            changes[name] = size if name.endswith("heads") and value > 1 else min(value, size)
        elif _TOKEN.fullmatch(name) and value >= VOCABULARY:
            changes[name] = next(tokens)
        elif name == "image_size" and "depths" not in settings:
            patch = settings.get("patch_size")
            changes[name] = min(value, 4 * patch if isinstance(patch, int) else 64)
    if settings.get("num_key_value_heads", 0) == settings.get("num_attention_heads"):
        changes["num_key_value_heads"] = HEADS
    if "qk_rope_head_dim" in settings or "mrope_section" in str(settings.get("rope_parameters")):
        changes.pop("head_dim", None)
        changes.pop("qk_head_dim", None)
    return changes
