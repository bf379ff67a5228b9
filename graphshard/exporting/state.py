"""A module's modes, buffers and attributes: set for an export, and put back after it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module as all_modules
from torch.nn.parameter import is_lazy


def named_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, also those that are not saved, under all their names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(parameters) | dict(module.named_buffers(remove_duplicate=False))


def hooked(module: torch.nn.Module) -> list[str]:
    """The layers and parameters with a hook that may change a gradient."""
    everywhere = all_modules._global_backward_hooks or all_modules._global_backward_pre_hooks
    layers = [
        path or type(module).__name__
        for path, part in module.named_modules()
        if everywhere or part._backward_hooks or part._backward_pre_hooks
    ]
    return layers + [
        name
        for name, parameter in module.named_parameters()
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    ]


@contextmanager
def in_mode(module: torch.nn.Module, training: bool) -> Iterator[None]:
    """In training, layers that the user left in eval mode stay so, unless all are.

    Afterwards every attribute is the object that it was.
    """
    tables = [t for m in module.modules() for t in (vars(m), m._buffers, m._parameters)]
    saved = [dict(table) for table in tables]
    fast = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)  # it gives padded tokens other values
        if not training:
            module.eval()
        elif not any(part.training for part in module.modules()):
            module.train()
        with torch.inference_mode(False), torch.enable_grad():
            _replace_inference_tensors(tables)
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        for table, entries in zip(tables, saved, strict=True):
            table.clear()
            table.update(entries)


def _replace_inference_tensors(tables: list[dict[str, Any]]) -> None:
    """Autograd takes none that was made under `inference_mode`. Tied ones share their copy."""
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for table in tables:
        for name, old in table.items():
            if isinstance(old, torch.Tensor) and not is_lazy(old) and old.is_inference():
                new = old.detach().clone()
                if isinstance(old, torch.nn.Parameter):
                    new = torch.nn.Parameter(new, old.requires_grad)
                table[name] = copies.setdefault(old, new)


@contextmanager
def on_copies(module: torch.nn.Module, updated: Collection[str]) -> Iterator[None]:
    """A real run changes only copies of the buffers, and of the parameters that are `updated`.

    It starts with no gradients, and leaves none.
    """
    gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
    module.zero_grad()
    parameters = (p for name, p in module.named_parameters() if name in updated)
    tables = [(part._buffers, dict(part._buffers)) for part in module.modules()]
    saved = [(tensor, tensor.data) for tensor in (*module.buffers(), *parameters)]
    for tensor, data in saved:
        tensor.data = data.clone()
    try:
        yield
    finally:
        for tensor, data in saved:
            tensor.data = data
        for table, entries in tables:
            table.update({name: buffer for name, buffer in entries.items() if buffer is not None})
        for parameter, gradient in gradients:
            parameter.grad = gradient
