"""One call of a module, from named tensors to named tensors: what gets traced."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from graphshard.errors import InputError

Tensors = dict[str, torch.Tensor]
Dims = Mapping[str, Mapping[int, str]]


class ModuleCall(NamedTuple):
    module: torch.nn.Module
    run: Callable[[Tensors], Tensors]
    inputs: Tensors
    #: The name of each dynamic dimension, by input.
    dims: Dims


def module_call(module: Any, inputs: Any, dims: Dims | None) -> ModuleCall:
    """The call of `module` on `inputs`, which are arguments by name or by position."""
    if not isinstance(module, torch.nn.Module):
        kind = type(module).__name__
        raise InputError(f"cannot export a {kind}: give a torch.nn.Module, a name or a folder")
    arguments = _by_name(module, inputs)
    examples = {name: _example(x) for name, x in arguments.items() if _is_tensor(x)}
    if not examples:
        raise InputError("a module needs example `inputs`: tensors or arrays, by name or position")
    for name, named in (dims or {}).items():
        if name not in examples or not set(named) <= set(range(examples[name].ndim)):
            raise InputError(f"`dims` names {name!r} {list(named)}, which the inputs do not have")

    def run(tensors: Tensors) -> Tensors:
        given = arguments | tensors
        by_name = isinstance(inputs, Mapping)
        return named_tensors(module(**given) if by_name else module(*given.values()))

    return ModuleCall(module, run, examples, usual_dims(examples) if dims is None else dims)


def usual_dims(inputs: Tensors) -> dict[str, dict[int, str]]:
    """The first dimension is the batch, and the second of ids and masks is the sequence."""
    dims: dict[str, dict[int, str]] = {name: {} for name in inputs}
    tensors = {name: tensor for name, tensor in inputs.items() if tensor.ndim}
    tokens = {name: t for name, t in tensors.items() if t.ndim == 2 and not t.is_floating_point()}
    for dim, label, group in (0, "batch", tensors), (1, "sequence", tokens):
        sizes = [tensor.shape[dim] for tensor in group.values()]
        for name, size in zip(group, sizes, strict=True):
            if size == sizes[0]:
                dims[name][dim] = label
    return dims


def named_tensors(result: Any) -> Tensors:
    """The tensors in a module's result, under their keys where it has keys."""

    def walk(part: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(part, torch.Tensor):
            yield ".".join(path) or "output", part
        elif isinstance(part, Mapping):
            for key, inner in part.items():
                yield from walk(inner, (*path, str(key)))
        elif isinstance(part, tuple | list):
            for at, inner in enumerate(part):
                yield from walk(inner, (*(path or ["output"]), str(at)))

    return dict(walk(result, ()))


def _by_name(module: torch.nn.Module, inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    values = inputs if isinstance(inputs, Sequence) else [inputs]
    formal = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in formal if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {names[at] if at < len(names) else f"input_{at}": x for at, x in enumerate(values)}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _example(value: Any) -> torch.Tensor:
    # A copy, because torch takes one tensor that is passed twice for one input.
    return torch.tensor(value) if isinstance(value, np.ndarray) else value.detach().clone()
