"""Models exported from torch, by the dynamo exporter unless their name says otherwise."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from models.feeds import GPT2, SMOLLM, Feed, MakeFeed, noise, text

BERT = "google-bert/bert-base-uncased"
BATCH = {0: "batch"}
TOKENS = {0: "batch", 1: "seq"}


class FirstOutput(torch.nn.Module):
    """Takes a model's inputs by position. Its weights' names start with `m.`."""

    def __init__(self, model: torch.nn.Module, names: list[str], fixed: dict[str, Any]) -> None:
        super().__init__()
        self.m, self.names, self.fixed = model, names, fixed

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return self.m(**dict(zip(self.names, args, strict=True)), **self.fixed)[0]


def export(
    model: torch.nn.Module,
    feed: MakeFeed,
    dims: list[dict[int, str]],
    path: Path,
    *,
    dynamo: bool = True,
    opset: int | None = None,
    **fixed: Any,
) -> MakeFeed:
    example = feed(False)
    options: dict[str, Any] = (
        {"dynamic_shapes": (tuple(dims),), "external_data": True, "verbose": False}
        if dynamo
        else {"dynamic_axes": dict(zip(example, dims, strict=True)) | {"output": dims[0]}}
    )
    with torch.no_grad():
        torch.onnx.export(
            FirstOutput(model, list(example), fixed).eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            output_names=["output"],
            dynamo=dynamo,
            opset_version=opset,
            **options,
        )
    return feed


def causal(repo: str, path: Path, **options: Any) -> MakeFeed:
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    return export(model, text(repo), [TOKENS] * 2, path, use_cache=False, **options)


def bert(path: Path) -> MakeFeed:
    model = transformers.AutoModel.from_pretrained(BERT, dtype=torch.float32)
    return export(model, text(BERT, token_types=True), [TOKENS] * 3, path)


def resnet50(path: Path) -> MakeFeed:
    def feed(odd: bool) -> Feed:
        return {"pixel_values": noise(3 if odd else 4, 3, 224, 224)}

    classifier = transformers.AutoModelForImageClassification
    model = classifier.from_pretrained("microsoft/resnet-50", dtype=torch.float32)
    return export(model, feed, [BATCH], path)


def wan(path: Path, *, timestep_per_token: bool) -> MakeFeed:
    """A small Wan video transformer with random weights."""
    from diffusers import WanTransformer3DModel

    def feed(odd: bool) -> Feed:
        batch, frames, height, width, words = (3, 3, 6, 10, 7) if odd else (4, 2, 8, 20, 14)
        tokens = frames * (height // 2) * (width // 2)
        shape = (batch, tokens) if timestep_per_token else (batch,)
        return {
            "hidden_states": noise(batch, 4, frames, height, width),
            "timestep": np.random.default_rng(0).uniform(0, 1000, shape).astype(np.float32),
            "encoder_hidden_states": noise(batch, words, 16),
        }

    torch.manual_seed(0)
    model = WanTransformer3DModel(
        patch_size=(1, 2, 2),
        num_attention_heads=4,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=32,
        ffn_dim=64,
        num_layers=2,
        rope_max_seq_len=32,
    )
    with torch.no_grad():  # the exporter merges equal initializers, such as fresh norm weights
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    video = BATCH | {2: "frames", 3: "height", 4: "width"}
    dims = [video, TOKENS if timestep_per_token else BATCH, BATCH | {1: "text_seq"}]
    return export(model, feed, dims, path, return_dict=False)


distilgpt2 = partial(causal, GPT2)
distilgpt2_legacy = partial(causal, GPT2, dynamo=False, opset=17)
distilgpt2_opset23 = partial(causal, GPT2, opset=23)
smollm2 = partial(causal, SMOLLM)
wan_t1d = partial(wan, timestep_per_token=False)
wan_t2d = partial(wan, timestep_per_token=True)
