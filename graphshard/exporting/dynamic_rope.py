"""Dynamic NTK rope, in a form that can be traced."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def unbranch_dynamic_rope(model: torch.nn.Module) -> None:
    """transformers updates the frequencies under an `if` on the positions, which no trace holds."""
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic":
            module.rope_type = "default"
            del module.inv_freq
            module.register_forward_pre_hook(_set_frequencies, with_kwargs=True)
            module.register_forward_hook(lambda rope, *_: delattr(rope, "inv_freq"))


def _set_frequencies(rope: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    length = (arguments[1] if arguments[1:] else keywords["position_ids"]).max() + 1
    stretched, _ = ROPE_INIT_FUNCTIONS["dynamic"](rope.config, seq_len=length)
    # No comparison: at one, `generate` would compute the cache again, and transformers does not.
    beyond = (length - rope.original_max_seq_len).clamp(0, 1)
    rope.inv_freq = beyond * stretched + (1 - beyond) * rope.original_inv_freq
