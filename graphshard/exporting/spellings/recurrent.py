"""Recurrent layers as ONNX's own ops. torch's tracing fixes the length of their sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graphshard.exporting.spellings.table import RESULTS, Spelling, spells


def _recurrent(op_type: str, gates: Sequence[int], **attributes: Any) -> Spelling:
    """`gates` has torch's number for each of ONNX's gates."""

    def reordered(tensors: Sequence[Tensor]) -> Tensor:
        parts = torch.stack(list(tensors)).chunk(len(gates), 1)
        return torch.cat([parts[gate] for gate in gates], 1)

    def spelling(
        x: Tensor,
        hx: Tensor | Sequence[Tensor],
        weights: Sequence[Tensor],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...] | None:
        firsts, count = [hx] if isinstance(hx, Tensor) else hx, 4 if has_biases else 2
        directions = 1 + bool(bidirectional)
        # A packed sequence comes with other arguments, and a projection with more weights.
        if not isinstance(has_biases, bool) or len(weights) != layers * directions * count:
            return None
        is_learnt = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *firsts, *weights))
        width, lasts = firsts[0].shape[2], []
        settings = {
            name: [value] * directions if name == "activations" else value
            for name, value in attributes.items()
        }
        settings |= {
            "hidden_size": width,
            "direction": "bidirectional" if bidirectional else "forward",
        }
        x = x.transpose(0, 1) if batch_first else x
        for at in range(0, layers * directions, directions):
            x = functional.dropout(x, dropout) if at and train and dropout else x
            own = weights[at * count : (at + directions) * count]
            w, r, *biases = (reordered(own[kind::count]) for kind in range(count))
            states = [first[at : at + directions] for first in firsts]
            (steps, batch, _), bias = x.shape, torch.cat(biases, 1) if biases else None
            y, *last = torch.onnx.ops.symbolic_multi_out(
                op_type,
                [x, w, r, bias, None, *states],
                settings,
                dtypes=[x.dtype] * (1 + len(states)),
                shapes=[[steps, directions, batch, width], *(state.shape for state in states)],
            )
            for result in y, *last:  # which tells the tracing that gradients pass what follows
                result.requires_grad_(is_learnt)
            x = y.transpose(1, 2).flatten(2)
            lasts.append(last)
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*lasts, strict=True))

    return spelling


spells(RESULTS, torch.lstm)(_recurrent("LSTM", [0, 3, 1, 2]))
spells(RESULTS, torch.gru)(_recurrent("GRU", [1, 0, 2], linear_before_reset=1))
spells(RESULTS, torch.rnn_tanh)(_recurrent("RNN", [0]))
spells(RESULTS, torch.rnn_relu)(_recurrent("RNN", [0], activations="Relu"))
