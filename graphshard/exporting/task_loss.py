"""Which of the trainer's losses a Hugging Face model computes, found by trying them.

The task alone does not tell: some decoders do not shift their labels, and some models add terms.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.nn import functional

from graphshard.exporting.call import ModuleCall, Tensors
from graphshard.exporting.pretrained_call import running
from graphshard.graph.recorded_task import (
    DECODER_INPUT,
    DECODER_TOKENS,
    LOSS,
    POSITIONS,
    SPAN_LOGITS,
)
from graphshard.passes.training.add_loss import IGNORED_LABEL

_LOGITS, _LABELS = "logits", "labels"
_TOLERANCE = 1e-5


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def _span(found: Tensors) -> torch.Tensor:
    pairs = zip(SPAN_LOGITS, POSITIONS, strict=True)
    return torch.stack([_cross_entropy(found[logits], found[at]) for logits, at in pairs]).mean()


# Each from a call's outputs and labels.
_LOSSES: dict[str, Callable[[Tensors], torch.Tensor]] = {
    "cross-entropy": lambda t: _cross_entropy(t[_LOGITS], t[_LABELS]),
    "causal-lm": lambda t: _cross_entropy(t[_LOGITS][:, :-1], t[_LABELS][:, 1:]),
    "mse": lambda t: functional.mse_loss(t[_LOGITS], t[_LABELS]),
    "bce": lambda t: functional.binary_cross_entropy_with_logits(t[_LOGITS], t[_LABELS]),
    "span": _span,
}


def loss_record(call: ModuleCall) -> dict[str, str]:
    """The metadata for the model's loss: none, if it has none or one that the trainer lacks."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        with running(call.module):
            outputs = call.run(call.inputs)
        with suppress(Exception):  # it takes other labels, or none
            names, labels = _candidates(call.module.config, outputs)
            inferring = outputs | labels | {"loss": call.run(call.inputs | labels)["loss"]}
            with _training(call.module):
                learning = call.run(call.inputs | labels) | labels
            for name in names:
                if all(_agree(_LOSSES[name](t), t["loss"]) for t in (inferring, learning)):
                    return {LOSS: name} | _decoder_record(call, labels)
    return {}


def _candidates(config: Any, outputs: Tensors) -> tuple[list[str], Tensors]:
    """The losses that the outputs allow, and labels for them."""
    if SPAN_LOGITS[0] in outputs:
        rows, length = outputs[SPAN_LOGITS[0]].shape
        return ["span"], {name: torch.randint(length, [rows]) for name in POSITIONS}
    first, logits = next(iter(outputs.items()))
    if first != _LOGITS:
        return [], {}
    *positions, classes = logits.shape
    problem = getattr(config, "problem_type", None)
    if logits.ndim == 2 and (classes == 1 or problem not in (None, "single_label_classification")):
        return ["mse", "bce"], {_LABELS: torch.rand(logits.shape)}
    labels = torch.randint(classes, positions)
    if logits.ndim == 2:
        return ["cross-entropy"], {_LABELS: labels}
    labels[-1, -2:] = IGNORED_LABEL
    return ["cross-entropy", "causal-lm"], {_LABELS: labels}


def _decoder_record(call: ModuleCall, labels: Tensors) -> dict[str, str]:
    """Whether the model, given no input for its decoder, shifts the labels in the usual way."""
    config = call.module.config
    with suppress(Exception):
        start, padding = int(config.decoder_start_token_id), int(config.pad_token_id)
        ids = labels[_LABELS].roll(1, -1)
        ids[:, 0] = start
        ids[ids == IGNORED_LABEL] = padding
        rest = {name: tensor for name, tensor in call.inputs.items() if name != DECODER_INPUT}
        given, derived = call.run(rest | {DECODER_INPUT: ids}), call.run(rest | labels)
        if DECODER_INPUT in call.inputs and _agree(given[_LOGITS], derived[_LOGITS]):
            return {DECODER_TOKENS: f"{start} {padding}"}
    return {}


def _agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return bool(torch.allclose(ours, theirs, rtol=_TOLERANCE, atol=0))


@contextmanager
def _training(module: torch.nn.Module) -> Iterator[None]:
    """Some terms are added only in this mode. The running statistics stay as they were."""
    saved = {name: buffer.clone() for name, buffer in module.named_buffers()}
    module.train()
    try:
        yield
    finally:
        module.eval()
        for name, buffer in module.named_buffers():
            if name in saved and buffer.shape == saved[name].shape:
                buffer.copy_(saved[name])
