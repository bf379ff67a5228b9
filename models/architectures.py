"""Tiny models of many architectures, with random weights. They show what the strategies split."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from models.exported import BATCH, TOKENS, export
from models.feeds import Feed, MakeFeed, noise

WORDS = 256
IMAGE = BATCH | {2: "height", 3: "width"}
ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
TEXT = ENCODER | {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "max_position_embeddings": 128}
SEQ2SEQ = {"d_model": 64} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 192}.items()
}


def _export(
    make: Callable[[], torch.nn.Module],
    feed: MakeFeed,
    dims: list[dict[int, str]],
    path: Path,
    **fixed: Any,
) -> MakeFeed:
    torch.manual_seed(0)
    model = make()
    with torch.no_grad():  # the exporter drops zero biases, and merges equal gains
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return export(model, feed, dims, path, **fixed)


def _configured(head: str, kind: str, config: dict[str, Any], **options: Any) -> torch.nn.Module:
    auto = getattr(transformers, f"AutoModel{head}")
    return auto.from_config(transformers.AutoConfig.for_model(kind, **config), **options)


def _rows(odd: bool) -> int:
    return 3 if odd else 4


def _ids(*shape: int, count: int = WORDS - 1) -> Any:
    return np.random.default_rng(0).integers(3, count, shape)


def _words(odd: bool) -> Feed:
    ids = _ids(_rows(odd), 11 if odd else 8)
    mask = np.ones_like(ids)
    mask[-1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _decoder(kind: str, path: Path, load: Any = (), **config: Any) -> MakeFeed:
    make = partial(_configured, "ForCausalLM", kind, DECODER | config, **dict(load))
    return _export(make, _words, [TOKENS] * 2, path, use_cache=False)


def _classifier(kind: str, side: int, path: Path, **config: Any) -> MakeFeed:
    config |= {"image_size": side, "num_labels": 10}
    make = partial(_configured, "ForImageClassification", kind, config, attn_implementation="eager")
    return _export(
        make, lambda odd: {"pixel_values": noise(_rows(odd), 3, side, side)}, [BATCH], path
    )


bitnet = partial(_decoder, "bitnet")
phi3 = partial(_decoder, "phi3")
gemma2 = partial(
    _decoder, "gemma2", load={"attn_implementation": "eager"}, head_dim=16, sliding_window=6
)
mixtral = partial(
    _decoder, "mixtral", load={"experts_implementation": "batched_mm"}, num_local_experts=8
)
deepseek = partial(
    _decoder,
    "deepseek_v3",
    num_key_value_heads=4,
    first_k_dense_replace=2,
    q_lora_rank=24,
    kv_lora_rank=16,
    qk_rope_head_dim=8,
    qk_nope_head_dim=16,
    v_head_dim=16,
)
falcon = partial(_decoder, "falcon", multi_query=True)
swin = partial(
    _classifier, "swin", 64, embed_dim=32, depths=[2, 2], num_heads=[2, 4], window_size=4
)
convnext = partial(_classifier, "convnext", 32, num_stages=2, hidden_sizes=[32, 64], depths=[1, 2])
mobilenet = partial(_classifier, "mobilenet_v2", 64, depth_multiplier=0.25)


class _Adapted(torch.nn.Module):
    def __init__(self, base: torch.nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, rank, bias=False)
        self.up = torch.nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + 2 * self.up(self.down(x))


def lora(path: Path) -> MakeFeed:
    """A Llama with an unmerged adapter on every projection."""

    def make() -> torch.nn.Module:
        model = _configured("ForCausalLM", "llama", DECODER)
        for name, module in list(model.named_modules()):
            if name.endswith("_proj"):
                model.set_submodule(name, _Adapted(module))
        return model

    return _export(make, _words, [TOKENS] * 2, path, use_cache=False)


def mamba(path: Path) -> MakeFeed:
    """Its scan is a loop in Python, so the length is fixed."""
    config = {"vocab_size": WORDS, "hidden_size": 64, "num_hidden_layers": 2, "state_size": 8}
    make = partial(_configured, "ForCausalLM", "mamba", config)
    return _export(
        make, lambda odd: {"input_ids": _ids(_rows(odd), 6)}, [BATCH], path, use_cache=False
    )


def t5(path: Path) -> MakeFeed:
    def feed(odd: bool) -> Feed:
        return _words(odd) | {"decoder_input_ids": _ids(_rows(odd), 7 if odd else 5)}

    config = {"vocab_size": WORDS, "d_model": 64, "d_kv": 16, "d_ff": 192}
    config |= {"num_layers": 2, "num_heads": 4}
    make = partial(_configured, "ForSeq2SeqLM", "t5", config, attn_implementation="eager")
    return _export(make, feed, [TOKENS, TOKENS, BATCH | {1: "answer"}], path, use_cache=False)


def clip(path: Path) -> MakeFeed:
    def feed(odd: bool) -> Feed:
        return _words(odd) | {"pixel_values": noise(5 if odd else 2, 3, 32, 32)}

    vision = ENCODER | {"image_size": 32, "patch_size": 8}
    config = {"text_config": TEXT, "vision_config": vision, "projection_dim": 32}
    make = partial(_configured, "", "clip", config)
    return _export(make, feed, [TOKENS, TOKENS, {0: "images"}], path)


def llava(path: Path) -> MakeFeed:
    """The first two rows have an image each."""

    def feed(odd: bool) -> Feed:
        words = _words(odd)
        words["input_ids"][:2, 1:5] = WORDS - 1
        return words | {"pixel_values": noise(2, 3, 16, 16)}

    vision = {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
    config = {
        "text_config": DECODER | {"model_type": "llama"},
        "vision_config": ENCODER | vision,
        "image_token_index": WORDS - 1,
        "vision_feature_layer": -1,
    }
    make = partial(_configured, "ForImageTextToText", "llava", config)
    with mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):  # ONNX has no asserts
        return _export(make, feed, [TOKENS, TOKENS, {}], path, use_cache=False)


def detr(path: Path) -> MakeFeed:
    def feed(odd: bool) -> Feed:
        return {"pixel_values": noise(3, 3, 72, 56) if odd else noise(4, 3, 64, 48)}

    backbone = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], out_features=["stage2"]
    )
    config = SEQ2SEQ | {"backbone_config": backbone, "num_queries": 10, "num_labels": 7}
    return _export(partial(_configured, "ForObjectDetection", "detr", config), feed, [IMAGE], path)


def wav2vec2(path: Path) -> MakeFeed:
    def feed(odd: bool) -> Feed:
        return {"input_values": noise(_rows(odd), 1111 if odd else 800)}

    config = ENCODER | {
        "vocab_size": 32,
        "conv_dim": [32] * 3,
        "conv_stride": [5, 2, 2],
        "conv_kernel": [10, 3, 3],
        "num_conv_pos_embeddings": 16,
        "num_conv_pos_embedding_groups": 4,
    }
    make = partial(_configured, "ForCTC", "wav2vec2", config)
    return _export(make, feed, [BATCH | {1: "samples"}], path)


def _diffusion(kind: str, **config: Any) -> Any:
    import diffusers

    return getattr(diffusers, kind)(**config)


def _latents(odd: bool) -> Any:
    return noise(3, 4, 20, 12) if odd else noise(4, 4, 16, 24)


def _steps(odd: bool) -> Any:
    return np.linspace(0.1, 0.9, _rows(odd), dtype=np.float32)


def _prompt(odd: bool) -> Feed:
    return {"encoder_hidden_states": noise(_rows(odd), 9 if odd else 7, 32)}


def unet(path: Path) -> MakeFeed:
    def feed(odd: bool) -> Feed:
        return {"sample": _latents(odd), "timestep": 1000 * _steps(odd)} | _prompt(odd)

    make = partial(
        _diffusion,
        "UNet2DConditionModel",
        block_out_channels=[32, 64],
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=4,
        cross_attention_dim=32,
    )
    return _export(make, feed, [IMAGE, BATCH, TOKENS], path)


class _Decoding(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.vae = _diffusion(
            "AutoencoderKL",
            block_out_channels=[32, 64],
            norm_num_groups=8,
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
        )

    def forward(self, latents: torch.Tensor) -> Any:
        return self.vae.decode(latents)


def vae(path: Path) -> MakeFeed:
    return _export(_Decoding, lambda odd: {"latents": _latents(odd)}, [IMAGE], path)


def dit(path: Path) -> MakeFeed:
    def feed(odd: bool) -> Feed:
        return {
            "hidden_states": noise(_rows(odd), 4, 8, 8),
            "timestep": 1000 * _steps(odd),
            "class_labels": _ids(_rows(odd), count=100),
        }

    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
    make = partial(_diffusion, "DiTTransformer2DModel", num_embeds_ada_norm=100, **sizes)
    return _export(make, feed, [BATCH] * 3, path)


def flux(path: Path) -> MakeFeed:
    def feed(odd: bool) -> Feed:
        patches, prompt = 35 if odd else 24, _prompt(odd)
        return {
            "hidden_states": noise(_rows(odd), patches, 16),
            **prompt,
            "pooled_projections": noise(_rows(odd), 32),
            "timestep": _steps(odd),
            "img_ids": noise(patches, 3),
            "txt_ids": noise(prompt["encoder_hidden_states"].shape[1], 3),
        }

    make = partial(
        _diffusion,
        "FluxTransformer2DModel",
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        num_attention_heads=4,
        attention_head_dim=16,
        axes_dims_rope=[4, 6, 6],
        joint_attention_dim=32,
        pooled_projection_dim=32,
    )
    dims = [BATCH | {1: "patches"}, TOKENS, BATCH, BATCH, {0: "patches"}, {0: "seq"}]
    return _export(make, feed, dims, path)


class _Dlrm(torch.nn.Module):
    def __init__(self, tables: list[int]) -> None:
        super().__init__()
        nn = torch.nn
        self.tables = nn.ModuleList(nn.Embedding(rows, 16) for rows in tables)
        self.encode = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, 16))
        pairs = (1 + len(tables)) ** 2
        self.score = nn.Sequential(nn.Linear(16 + pairs, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, counts: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor]:
        encoded = self.encode(counts)
        found = (table(column) for table, column in zip(self.tables, ids.unbind(1), strict=True))
        features = torch.stack([encoded, *found], 1)
        pairs = torch.bmm(features, features.mT).flatten(1)
        return (self.score(torch.cat([encoded, pairs], 1)),)


def _recommender(tables: list[int], path: Path) -> MakeFeed:
    def feed(odd: bool) -> Feed:
        ids = _ids(_rows(odd), len(tables), count=min(tables))
        return {"counts": noise(_rows(odd), 13), "ids": ids}

    return _export(partial(_Dlrm, tables), feed, [BATCH] * 2, path)


dlrm = partial(_recommender, [20000, 15000, 10001, 5000])
dlrm_60 = partial(_recommender, [4000] * 60)
