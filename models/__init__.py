"""Recipes that fetch or export real models. `python -m models NAME...` builds them.

A model's folder holds model.onnx, inputs.npz (batch 4) and inputs_odd.npz (batch 3, odd lengths).
"""

import os
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np

_ARCHITECTURES = """
    bitnet clip convnext deepseek detr dit dlrm dlrm_60 falcon flux gemma2 llava lora mamba mixtral
    mobilenet phi3 swin t5 unet vae wav2vec2
"""
# The module of each recipe, imported on demand: `published` needs no torch.
RECIPES = {
    "minilm": "published",
    "minilm_int8": "published",
    "minilm_fused": "published",
    "minilm_fused_fp16": "published",
    "bert": "exported",
    "distilgpt2": "exported",
    "distilgpt2_legacy": "exported",
    "distilgpt2_opset23": "exported",
    "resnet50": "exported",
    "smollm2": "exported",
    "wan_t1d": "exported",
    "wan_t2d": "exported",
    "distilgpt2_kv": "decoders",
    "distilgpt2_merged": "decoders",
    "genai_fp32": "decoders",
    "genai_int4": "decoders",
    "genai_llama1b": "decoders",
    **dict.fromkeys(_ARCHITECTURES.split(), "architectures"),
}


def folder(name: str) -> Path:
    default = Path(__file__).parent.parent / ".cache" / "models"
    return Path(os.environ.get("GRAPHSHARD_MODELS") or default).absolute() / name


def build(name: str) -> Path:
    """The model's folder, built unless it exists."""
    final = folder(name)
    if final.exists():
        return final
    final.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=final.parent) as scratch:
        (work := Path(scratch, name)).mkdir()
        feed = getattr(import_module(f"models.{RECIPES[name]}"), name)(work / "model.onnx")
        np.savez(work / "inputs.npz", **feed(False))
        np.savez(work / "inputs_odd.npz", **feed(True))
        if not final.exists():  # another process may have been faster
            work.rename(final)
    return final
