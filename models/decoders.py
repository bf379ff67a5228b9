"""Language models that take and give a KV cache."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnx import helper

from models import build
from models.exported import BATCH, TOKENS
from models.feeds import GPT2, SMOLLM, TEXTS, Feed, MakeFeed, tokenizer

PAST = "past_key_values"


def decode_step(repo: str, path: Path, odd: bool) -> Feed:
    """One new token on the model's own cache: batch 4 after 8 tokens, or batch 3 after 5."""
    batch, past = (3, 5) if odd else (4, 8)
    rows = tokenizer(repo).encode_batch([f"{text} {text}" for text in TEXTS[:batch]])
    ids = np.array([row.ids[: past + 1] for row in rows], np.int64)
    session = onnxruntime.InferenceSession(path)
    shapes = {value.name: value.shape for value in session.get_inputs()}
    config = transformers.AutoConfig.from_pretrained(repo)
    head_size = config.hidden_size // config.num_attention_heads

    def feed(start: int, stop: int, cache: Feed) -> Feed:
        known = cache | {
            "input_ids": ids[:, start:stop].copy(),
            "attention_mask": np.ones((batch, stop), np.int64),
            "position_ids": np.tile(np.arange(start, stop), (batch, 1)),
            "use_cache_branch": np.array([start > 0]),
        }
        return {name: known[name] for name in shapes}

    empty = {
        name: np.zeros((batch, shape[1], 0, head_size), np.float32)
        for name, shape in shapes.items()
        if name.startswith(PAST)
    }
    present = session.run([name.replace(PAST, "present") for name in empty], feed(0, past, empty))
    return feed(past, past + 1, dict(zip(empty, present, strict=True)))


def smollm2_snapshot() -> Path:
    transformers.AutoTokenizer.from_pretrained(SMOLLM)  # these three fill the snapshot's folder
    hf_hub_download(SMOLLM, "config.json")
    return Path(hf_hub_download(SMOLLM, "model.safetensors")).parent


def genai(precision: str, path: Path) -> MakeFeed:
    """SmolLM2 from onnxruntime-genai's model builder."""
    _run_builder(smollm2_snapshot(), precision, path)
    return partial(decode_step, SMOLLM, path)


def genai_llama1b(path: Path) -> MakeFeed:
    """The layers of Llama 3.2 1B with random weights, and SmolLM2's vocabulary, in int4."""
    config = transformers.AutoConfig.from_pretrained(SMOLLM)
    config.update({"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16})
    config.update({"num_attention_heads": 32, "num_key_value_heads": 8, "initializer_range": 0.02})
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as saved:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(saved)
        transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(saved)
        _run_builder(Path(saved), "int4", path)
    return partial(decode_step, SMOLLM, path)  # whose heads are as wide


def _run_builder(pretrained: Path, precision: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        folders = ["-i", str(pretrained), "-o", str(path.parent), "-c", cache]
        options = ["-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *folders, *options], check=True, stdout=subprocess.DEVNULL)


class FlatCache(torch.nn.Module):
    """A causal language model whose cache is a list of tensors: key 0, value 0, key 1, ..."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.m = model

    def forward(
        self,
        ids: torch.Tensor,
        mask: torch.Tensor,
        positions: torch.Tensor,
        past: list[torch.Tensor],
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.m(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
        ).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def distilgpt2_kv(path: Path, takes_past: bool = True) -> MakeFeed:
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    heads, layers = model.config.num_attention_heads, model.config.num_hidden_layers
    slots = [f"{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
    past = [f"{PAST}.{slot}" for slot in slots if takes_past]
    example = (
        torch.ones(2, 3, dtype=torch.int64),
        torch.ones(2, 8 if takes_past else 3, dtype=torch.int64),
        torch.arange(3).repeat(2, 1),
        [torch.zeros(2, heads, 5, model.config.hidden_size // heads) for _ in past],
    )
    dims = TOKENS, BATCH | {1: "total"}, TOKENS, [BATCH | {2: "past"} for _ in past]
    with torch.no_grad():
        torch.onnx.export(
            FlatCache(model).eval(),
            example,
            path,
            input_names=["input_ids", "attention_mask", "position_ids", *past],
            output_names=["logits", *(f"present.{slot}" for slot in slots)],
            dynamic_shapes=dims,
            dynamo=True,
            external_data=True,
            verbose=False,
        )
    return partial(decode_step, GPT2, path)


def distilgpt2_merged(path: Path) -> MakeFeed:
    """The layout of Optimum's merged decoders: one If, with the weights in the outer graph."""
    later, first = onnx.load(build("distilgpt2_kv") / "model.onnx"), _without_past()
    weights: dict[object, onnx.TensorProto] = {}
    choice = helper.make_node(
        "If",
        ["use_cache_branch"],
        [value.name for value in later.graph.output],
        then_branch=_branch(later.graph, "past/", weights),
        else_branch=_branch(first.graph, "first/", weights),
    )
    flag = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    inputs = [*later.graph.input, flag]
    graph = helper.make_graph([choice], "merged", inputs, later.graph.output, [*weights.values()])
    model = helper.make_model(graph, opset_imports=later.opset_import, ir_version=later.ir_version)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return partial(decode_step, GPT2, path)


def _without_past() -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        distilgpt2_kv(path := Path(folder, "model.onnx"), takes_past=False)
        return onnx.load(path)


def _branch(
    graph: onnx.GraphProto, prefix: str, weights: dict[object, onnx.TensorProto]
) -> onnx.GraphProto:
    """The graph as a branch. Its weights join `weights`, where equal ones are one."""
    outer = {value.name: value.name for value in graph.input} | {"": ""}
    for weight in graph.initializer:
        content = weight.data_type, *weight.dims, onnx.numpy_helper.to_array(weight).tobytes()
        name, weight.name = weight.name, prefix + weight.name
        outer[name] = weights.setdefault(content, weight).name
    for node in graph.node:
        node.name = prefix + node.name
        for names in node.input, node.output:
            names[:] = [outer.get(name, prefix + name) for name in names]
    outputs = [
        helper.make_tensor_value_info(prefix + value.name, onnx.TensorProto.FLOAT, None)
        for value in graph.output
    ]
    return helper.make_graph(graph.node, prefix, [], outputs)


genai_fp32 = partial(genai, "fp32")
genai_int4 = partial(genai, "int4")
