"""Inputs for the models: real tokens with right padding, and seeded noise."""

from collections.abc import Callable
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

Feed = dict[str, NDArray[Any]]
# What a recipe returns. Its argument asks for the odd sizes.
MakeFeed = Callable[[bool], Feed]

GPT2 = "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The river rose all night, and by morning the old stone bridge at the edge of the village"
    " was gone.",
    "Split the matrix by columns.",
    "She packed three apples, a map and a compass before leaving.",
    "Every device holds one slice of the weights and sends its partial sum to all of the others.",
]


def noise(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def tokenizer(repo: str) -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))


def text(repo: str, *, token_types: bool = False) -> MakeFeed:
    def feed(odd: bool) -> Feed:
        batch, length = (3, 13) if odd else (4, 16)
        encoder = tokenizer(repo)
        encoder.enable_truncation(length)
        encoder.enable_padding(length=length)
        rows = encoder.encode_batch(TEXTS[:batch])
        arrays = {
            "input_ids": np.array([row.ids for row in rows], np.int64),
            "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        }
        if token_types:
            arrays["token_type_ids"] = np.zeros((batch, length), np.int64)
        return arrays

    return feed
