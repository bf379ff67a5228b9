"""Dimensions of a Hugging Face model's inputs that are given one size, as its code may demand."""

import math
import re
from collections.abc import Mapping

import torch

from graphshard.errors import InputError
from graphshard.exporting.call import ModuleCall

MAX_EXAMPLE_ELEMENTS = 1 << 28
_STATIC = re.compile(r"static shape of \d+ for dimension inputs\S*\[(\d+)\]\.shape\[(\d+)\]")


def with_sizes(call: ModuleCall, sizes: Mapping[str, object]) -> ModuleCall:
    """The example is cut, or its last element repeated."""
    known = {label: None for labels in call.dims.values() for label in labels.values()}
    fixed = {}
    for label, size in sizes.items():
        if label not in known:
            raise InputError(f"--dim names {label!r}, but the model has {', '.join(known)}")
        if not isinstance(size, int) or size < 1:
            raise InputError(f"--dim gives {label!r} the size {size!r}: give a number from 1")
        fixed[label] = size
    inputs, dims = dict(call.inputs), {}
    for name, labels in call.dims.items():
        shape = [fixed.get(labels.get(dim, ""), n) for dim, n in enumerate(inputs[name].shape)]
        if math.prod(shape) > MAX_EXAMPLE_ELEMENTS:
            raise InputError(f"input {name!r} of shape {shape} is too large: lower --dim")
        for dim, (old, new) in enumerate(zip(inputs[name].shape, shape, strict=True)):
            inputs[name] = inputs[name].index_select(dim, torch.arange(new).clamp(max=old - 1))
        dims[name] = {dim: label for dim, label in labels.items() if label not in fixed}
    return call._replace(inputs=inputs, dims=dims)


def fixed_by_code(call: ModuleCall, error: Exception) -> list[str]:
    """The dimensions that torch, by its error, could trace at only one size."""
    names, places = list(call.inputs), _STATIC.findall(str(error))
    return list(dict.fromkeys(call.dims[names[int(at)]][int(dim)] for at, dim in places))


def one_size_only(call: ModuleCall, labels: list[str]) -> InputError:
    return InputError(
        f"the code of a {type(call.module).__name__} exports for only one size of "
        f"{' and '.join(labels)}: give --dim {','.join(f'{label}=N' for label in labels)}"
    )
