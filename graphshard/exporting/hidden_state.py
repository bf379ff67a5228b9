"""State that a module keeps outside its buffers. A trace takes it for a constant."""

import random
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from graphshard.exporting.autograd import Untrainable
from graphshard.exporting.call import ModuleCall, Tensors
from graphshard.exporting.state import on_copies


def attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
    }


def changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name, value in after.items() if before.get(name) is not value]


def generators() -> dict[str, Any]:
    """The states of the random generators that are not torch's."""
    numpy_state = [np.array(part).tobytes() for part in np.random.get_state()]
    return {"Python's `random`": random.getstate(), "numpy.random": numpy_state}


def refuse_hidden_state(call: ModuleCall, updated: Collection[str]) -> None:
    """Call the module twice from the same weights. A cache may fill, but nothing may count."""
    states, start = generators(), attributes(call.module)
    first = _results(call, updated)
    for name, state in generators().items():
        if state != states[name]:
            raise Untrainable(f"its forward pass draws from {name}: use torch.rand")
    between = attributes(call.module)
    second = _results(call, updated)
    end = attributes(call.module)
    for name in changed(between, end):
        old, new = between.get(name), end[name]
        if isinstance(new, int) and isinstance(old, int) and old != new:
            raise Untrainable(f"its forward pass counts in the attribute {name!r}: use a buffer")
        if isinstance(new, float) and isinstance(old, float) and abs(old - new) > 0:
            raise Untrainable(f"its forward pass changes the number {name!r}: use a buffer")
    for name, tensor in first.items():
        if name not in second or not _same(tensor, second[name]):
            suspects = ", ".join(map(repr, changed(start, end)[:3])) or "an attribute"
            raise Untrainable(
                f"a second call gives another {name!r}, so it keeps state in {suspects}: "
                "use a buffer"
            )


def _results(call: ModuleCall, updated: Collection[str]) -> Tensors:
    with on_copies(call.module, updated), torch.random.fork_rng(devices=[]):
        try:
            outputs = call.run({name: x.clone() for name, x in call.inputs.items()})
        except Exception as error:  # the module's own code may raise anything
            raise Untrainable(f"torch cannot run it on the example inputs: {error}") from error
        buffers = {name: x for name, x in call.module.named_buffers() if name in updated}
        return {name: x.detach().clone() for name, x in (buffers | outputs).items()}


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(torch.allclose(a, b, atol=1e-6, equal_nan=True))
