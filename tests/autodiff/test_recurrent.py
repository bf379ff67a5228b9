"""Gradients of LSTM, GRU and RNN against torch, on cells written out from ONNX's definitions."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from graphshard.autodiff import NoGradient
from tests.autodiff.gradients import check_gradients, with_gradients
from tests.harness import make_model

WIDTH = 3
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def advance(kind, option, x, w, r, bias, h, c):
    of_input, of_hidden = x @ w.T + bias.chunk(2)[0], h @ r.T + bias.chunk(2)[1]
    if kind == "RNN":
        return (torch.relu if "Relu" in option else torch.tanh)(of_input + of_hidden), c
    if kind == "LSTM":
        i, o, f, g = (of_input + of_hidden).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c
    z, reset, _ = (of_input + of_hidden).sigmoid().chunk(3, -1)
    if "linear_before_reset" in option:
        recurrent = reset * of_hidden[-WIDTH:]
    else:
        recurrent = (reset * h) @ r[-WIDTH:].T + bias[-WIDTH:]
    return (1 - z) * (of_input[-WIDTH:] + recurrent).tanh() + z * h, c


def layer(kind, option, direction, x, w, r, bias, lengths, h0, c0):
    steps, rows, _ = x.shape
    y = x.new_zeros(steps, len(w), rows, WIDTH)
    last_h, last_c = y[0].clone(), y[0].clone()
    for d, row in np.ndindex(len(w), rows):
        h, c = h0[d, row], c0[d, row]
        for t in range(lengths[row])[:: -1 if d or direction == "reverse" else 1]:
            h, c = advance(kind, option, x[t, row], w[d], r[d], bias[d], h, c)
            y[t, d, row], last_h[d, row], last_c[d, row] = h, h, c
    return {"y": y, "h": last_h, "c": last_c}


@pytest.mark.parametrize(
    ("kind", "option", "direction", "optional", "results"),
    [
        ("LSTM", "", "forward", "", "y"),
        ("LSTM", "", "bidirectional", "bias lengths h0 c0", "y,h,c"),
        ("LSTM", "", "reverse", "h0", ",,c"),
        ("GRU", "", "bidirectional", "bias lengths h0", "y,h"),
        ("GRU", "linear_before_reset = 1,", "bidirectional", "bias h0", "y,h"),
        ("GRU", "linear_before_reset = 1,", "reverse", "lengths", ",h"),
        ("RNN", "", "bidirectional", "bias lengths h0", "y,h"),
        ("RNN", 'activations = ["Relu"],', "forward", "bias", "y"),
    ],
)
def test_a_layer(kind, option, direction, optional, results):
    d, gates = 1 + (direction == "bidirectional"), GATES[kind] * WIDTH
    types = {"x": "float[t,n,2]", "w": f"float[{d},{gates},2]", "r": f"float[{d},{gates},{WIDTH}]"}
    extra = {"bias": f"float[{d},{2 * gates}]", "lengths": "int32[n]"}
    extra |= dict.fromkeys(["h0", "c0"][: 1 + (kind == "LSTM")], f"float[{d},n,{WIDTH}]")
    types |= {name: extra[name] for name in optional.split()}
    operands = ", ".join(name if name in types else '""' for name in ("x", "w", "r", *extra))
    named = [name for name in results.split(",") if name]
    made = ", ".join(name or '""' for name in results.split(","))

    def reference(*tensors):
        (steps, rows, _), zeros = tensors[0].shape, tensors[0].new_zeros
        absent = {"bias": zeros(d, 2 * gates), "lengths": [steps] * rows}
        absent |= dict.fromkeys(["h0", "c0"], zeros(d, rows, WIDTH))
        found = layer(kind, option, direction, **absent | dict(zip(types, tensors, strict=True)))
        return [found[name] for name in named]

    for steps, lengths in (4, [4, 1, 0, 3]), (1, [1]):
        check_gradients(
            ", ".join(f"{dtype} {name}" for name, dtype in types.items()),
            f'{made} = {kind} <{option} direction = "{direction}", hidden_size = 3> ({operands})',
            reference,
            sizes={"t": steps, "n": len(lengths)},
            feed={"lengths": lengths} if "lengths" in types else None,
            outputs=",".join(named),
        )


@pytest.mark.parametrize(
    ("option", "operands", "reason"),
    [
        ("clip = 1.0,", "", "clip"),
        ("input_forget = 1,", "", "input_forget"),
        ('activations = ["Softsign", "Tanh", "Tanh"],', "", "Softsign"),
        ("", ', "", "", "", "", p', "peepholes"),
    ],
)
def test_other_cells_are_refused_by_name(option, operands, reason):
    text = f"""g (float[2,1,2] x, float[1,4,2] w, float[1,4,1] r, float[1,3] p) => (float[] y) {{
        y = LSTM <{option} hidden_size = 1> (x, w, r{operands}) }}"""
    with pytest.raises(NoGradient, match=f"LSTM .*{reason}"):
        with_gradients(make_model(text)[0], ["x"])
