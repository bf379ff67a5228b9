"""Greedy decoding with a cache: the loop that its contenders share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tools.bench.row import Feed

# From the new tokens' inputs and the past, by name, to the logits and the present, in order.
Step = Callable[[Feed, dict[str, Any]], Sequence[Any]]


def empty_cache(inputs: Sequence[Any]) -> Feed:
    """For a session's inputs, of which the cache's are [batch, heads, past, head size]."""
    shapes = {each.name: each.shape for each in inputs if each.name.startswith("past")}
    return {name: np.zeros((1, s[1], 0, s[3]), np.float32) for name, s in shapes.items()}


def decode(step: Step, past: dict[str, Any], prompt: Sequence[int], count: int) -> list[Any]:
    """The `count` tokens that follow the prompt, and the logits of the last."""
    tokens, seen = list(prompt), 0
    for _ in range(count):
        feed = {
            "input_ids": np.array([tokens[seen:]], np.int64),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens), dtype=np.int64)[None],
        }
        logits, *present = step(feed, past)
        past, seen = dict(zip(past, present, strict=True)), len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return [tokens[len(prompt) :], logits]
