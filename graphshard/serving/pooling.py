"""From an encoder's token vectors to one embedding, as its sentence-transformers files say."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from graphshard.errors import InputError
from graphshard.tokenizing.files import ModelFiles

Vectors = NDArray[np.floating[Any]]
VectorMap = Callable[[Vectors], Vectors]

# Each mode under its name, with its switch in older files. There, they are joined in this order.
_MODES: dict[str, tuple[str, VectorMap]] = {
    "cls": ("cls_token", lambda tokens: tokens[0]),
    "max": ("max_tokens", lambda tokens: tokens.max(0)),
    "mean": ("mean_tokens", lambda tokens: tokens.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda t: t.sum(0) / len(t) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda t: np.average(t, 0, np.arange(len(t)) + 1)),
    "lasttoken": ("lasttoken", lambda tokens: tokens[-1]),
}
_FLAG = {"mean": "mean", "first": "cls", "cls": "cls", "max": "max", "last": "lasttoken"}
_ACTIVATIONS: dict[str, VectorMap] = {
    "Identity": lambda vector: vector,
    "Tanh": np.tanh,
    "ReLU": lambda vector: np.maximum(vector, 0),
}


class SentenceModules:
    """All that sentence-transformers does around the encoder."""

    def __init__(self, files: ModelFiles, pooling: str | None, *, is_pooled: bool = False) -> None:
        """`pooling` replaces the files' mode. If `is_pooled`, only Normalize is left to do."""
        if pooling is not None and pooling not in _FLAG:
            raise InputError(f"--pooling is {pooling!r}: give one of {', '.join(_FLAG)}")
        self._modes = [_FLAG[pooling]] if pooling else []
        self._after: list[VectorMap] = []
        with files.failing("cannot follow the sentence-transformers files of"):
            transformer = files.json("sentence_bert_config.json")
            settings = files.json("config_sentence_transformers.json")
            self.max_tokens: int | None = transformer.get("max_seq_length")
            self._lowers = transformer.get("do_lower_case", False)
            name = settings.get("default_prompt_name")
            self._prefix: str = settings["prompts"][name] if name else ""
            self._width = settings.get("truncate_dim")
            modules = json.loads(files.text("modules.json") or "[]")
            if is_pooled:
                modules = [last for last in modules[-1:] if last["type"].endswith(".Normalize")]
            for module in modules:
                self._add(module["type"], module["path"], files)
        if not (self._modes or is_pooled):
            raise InputError(
                "the tokenizer comes with no modules.json that says how to pool: "
                "give --pooling, such as --pooling mean"
            )

    def prepare(self, text: str) -> str:
        return (self._prefix + text).lower() if self._lowers else self._prefix + text

    def embed(self, output: Vectors) -> NDArray[np.float32]:
        """`output` has a vector for each token of one text, or is one vector already."""
        vector = output.astype(np.float32)
        if self._modes:
            vector = np.concatenate([_MODES[mode][1](vector) for mode in self._modes])
        for module in self._after:
            vector = module(vector)
        return vector[: self._width].astype(np.float32)

    def _add(self, kind: str, folder: str, files: ModelFiles) -> None:
        if ".." in folder.split("/") or folder.startswith("/"):
            raise ValueError(f"the module in {folder} lies outside the model's folder")
        match kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else None:
            case "Transformer" | "Dropout":
                pass
            case "Pooling":
                config = files.json(f"{folder}/config.json")
                if self._prefix and not config.get("include_prompt", True):
                    raise ValueError("a default prompt that is not pooled is not supported")
                if not (config or self._modes):
                    raise ValueError(f"{folder}/config.json is missing")
                self._modes = self._modes or _modes(config)
            case "Normalize":
                self._after.append(
                    lambda vector: vector / np.maximum(np.linalg.norm(vector), 1e-12)
                )
            case "Dense":
                self._after.append(_dense(folder, files))
            case _:
                raise ValueError(f"the module {kind} is not supported")


def _modes(config: Mapping[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [
        mode
        for mode, (switch, _) in _MODES.items()
        if config.get(f"pooling_mode_{switch}", mode == "mean")
    ]
    modes = [named] if isinstance(named, str) else list(named)
    if not modes or set(modes) - _MODES.keys():
        raise ValueError(f"the pooling mode {named} is not supported")
    return modes


def _dense(folder: str, files: ModelFiles) -> VectorMap:
    config = files.json(f"{folder}/config.json")
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in _ACTIVATIONS or config.get("use_residual"):
        raise ValueError(f"of the layer in {folder}, {name} or a residual is not supported")
    if not (path := files.path(f"{folder}/model.safetensors")):
        raise ValueError(f"{folder}/model.safetensors is missing")
    weights = safetensors.numpy.load_file(path)
    matrix, bias = weights["linear.weight"].astype(np.float32), weights.get("linear.bias", 0)
    return lambda vector: _ACTIVATIONS[name](matrix @ vector + bias)
