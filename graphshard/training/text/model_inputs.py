"""What a model takes of a text, and whether it is a decoder."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format.files import read_model
from graphshard.format.kv_cache import find_caches
from graphshard.format.lengths import Feed, Lengths
from graphshard.graph import recorded_task
from graphshard.sharding.size import substitute
from graphshard.tokenizing.tokenizer import ModelTokenizer
from graphshard.training.compile.task import Task
from graphshard.training.data.batches import LABELS
from graphshard.training.data.token_rows import (
    DECODER_MASK,
    IDS,
    MASK,
    POSITIONS,
    TYPES,
    Collator,
    TokenRow,
)

_ROLES = {role: role for role in (IDS, MASK, TYPES, POSITIONS, DECODER_MASK)}
_ROLES |= {"input_mask": MASK, "mask": MASK, "segment_ids": TYPES}
_LONGEST = 1 << 24
_MASKS = "[MASK]", "<mask>"


def is_decoder(model: ir.Model, tokenizer: ModelTokenizer) -> bool:
    """Whether its first output scores the token that follows each of its input's."""
    graph = model.graph
    inputs, outputs = ([str(v.name) for v in values] for values in (graph.inputs, graph.outputs))
    if (
        not outputs
        or outputs[0] in recorded_task.HIDDEN_STATES
        or recorded_task.DECODER_INPUT in inputs
    ):
        return False
    shape = graph.outputs[0].shape
    if shape is not None and len(shape) != 3:
        return False
    has_cache = any(find_caches(inputs, outputs).values())
    if shape is not None and isinstance(classes := shape[-1], int):
        scores_tokens = classes >= tokenizer.tokenizer.get_vocab_size(with_added_tokens=False)
    else:
        scores_tokens = has_cache or outputs[0] == recorded_task.LOGITS
    return scores_tokens and (has_cache or not _fills_masks(tokenizer))


def collator_for(
    model: ir.Model, names: Sequence[str], tokenizer: ModelTokenizer, *, grouped: bool
) -> Collator:
    """`names` are those of the arrays that a batch must have."""
    given = [name for name in names if name not in (LABELS, recorded_task.DECODER_INPUT)]
    inputs = {_ROLES[name]: name for name in given if name in _ROLES}
    unknown = [name for name in given if name not in inputs.values()]
    values = {value.name: value for value in model.graph.inputs}
    if IDS not in inputs and len(unknown) == 1 and _is_integer(values.get(unknown[0])):
        inputs[IDS] = unknown.pop()
    if unknown or IDS not in inputs:
        cause = f"nothing in a text can feed {unknown[-1]!r}" if unknown else "it takes no tokens"
        raise InputError(f"cannot train this model on text: {cause}; give arrays, as in an .npz")
    shape = values[inputs[IDS]].shape
    width = shape[-1] if shape and isinstance(shape[-1], int) else None
    return Collator(inputs, _padding(tokenizer), grouped, width)


def most_tokens(task: Task, collate: Collator) -> int | None:
    """That the model's graph can take in a row, as far as its tables of positions show."""
    if collate.width:
        return collate.width

    def feed(positions: range) -> Feed:
        text = [[0] * positions.stop]
        batch = replace(collate, grouped=False)([TokenRow(text, text, targets=text[0])])
        empty = np.empty((1, 1, 0, 1))
        return {**dict.fromkeys(task.cache.pasts, empty), **batch}

    limits = Lengths(read_model(task.path).graph, feed).limit(), _within_slices(task, collate)
    return min(filter(None, limits), default=None)


def _within_slices(task: Task, collate: Collator) -> int | None:
    """Inference has assumed that a slice such as `table[:tokens]` stays in range."""
    symbols = task.manager.context.program.symbols
    origins = symbols.origins.items()
    names = [n for n, (value, dim) in origins if dim == 1 and value.name in collate.inputs.values()]
    gaps = {left - right for left, right, _ in symbols.requirements}

    def fails(tokens: int) -> bool:
        found = (substitute(gap, dict.fromkeys(names, tokens)) for gap in gaps)
        return any(isinstance(gap, int) and gap for gap in found)

    if not fails(_LONGEST):
        return None
    return bisect.bisect_left(range(_LONGEST), True, lo=1, key=fails) - 1


def _is_integer(value: ir.Value | None) -> bool:
    return bool(value and value.dtype and value.dtype.is_integer())


def _fills_masks(tokenizer: ModelTokenizer) -> bool:
    """BERT and its kin have a mask token, and close each text with a token of their own."""
    masks = tokenizer.token_id("mask_token"), *map(tokenizer.tokenizer.token_to_id, _MASKS)
    closes = tokenizer.tokenizer.encode("a").special_tokens_mask[1:][-1:] == [1]
    return closes and any(mask is not None for mask in masks)


def _padding(tokenizer: ModelTokenizer) -> int:
    """A decoder that classifies finds a row's end by the id in its config."""
    stated = tokenizer.files.json("config.json").get("pad_token_id")
    own = map(tokenizer.tokenizer.token_to_id, ("[PAD]", "<pad>"))
    ids = stated, tokenizer.token_id("pad_token"), *own, tokenizer.end_token
    return next((each for each in ids if isinstance(each, int) and each >= 0), 0)
