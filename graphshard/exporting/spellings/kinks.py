"""Functions whose gradient at a kink or a tie is not that of the ONNX ops that they become."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graphshard.exporting.spellings.table import GRADIENTS, Spelling, spells


@spells(GRADIENTS, functional.hardtanh)
def _hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Unlike `clamp`, it passes no gradient at its bounds."""
    inside = (input > min_val) & (input < max_val)
    result = torch.where(inside, input, input.detach().clamp(min_val, max_val))
    return input.copy_(result) if inplace else result


@spells(GRADIENTS, functional.relu6)
def _relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return _hardtanh(input, 0.0, 6.0, inplace)


def _first_extreme(find: Callable[..., Tensor], kind: Any) -> Spelling:
    """Along a dimension, the first of the elements that tie gets all of the gradient."""

    def spelling(input: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Any:
        if not isinstance(dim, int) or others or not input.ndim:
            return None
        at = find(input, dim, keepdim=True)
        return kind([x if keepdim else x.squeeze(dim) for x in (input.gather(dim, at), at)])

    return spelling


spells(GRADIENTS, torch.max, Tensor.max)(_first_extreme(torch.argmax, torch.return_types.max))
spells(GRADIENTS, torch.min, Tensor.min)(_first_extreme(torch.argmin, torch.return_types.min))


def _global_max_pool(rank: int) -> Spelling:
    def spelling(input: Tensor, output_size: Any) -> Any:
        if set([output_size] if isinstance(output_size, int) else output_size) != {1}:
            return None
        flat, shape = input.flatten(-rank), [*input.shape[:-rank], *[1] * rank]
        at = flat.argmax(-1, keepdim=True)
        return flat.gather(-1, at).reshape(shape), at.reshape(shape)

    return spelling


spells(GRADIENTS, torch.adaptive_max_pool1d)(_global_max_pool(1))
spells(GRADIENTS, torch._C._nn.adaptive_max_pool2d)(_global_max_pool(2))
spells(GRADIENTS, torch._C._nn.adaptive_max_pool3d)(_global_max_pool(3))


@spells(GRADIENTS, torch.clamp, Tensor.clamp, torch.clip, Tensor.clip)
@spells(GRADIENTS, torch.clamp_min, Tensor.clamp_min)
def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor | None:
    """A bound that is a tensor gets no gradient where it ties with the input."""
    if not isinstance(min, Tensor) and not isinstance(max, Tensor):
        return None
    raised = input if min is None else torch.where(input < min, min, input)
    return raised if max is None else torch.where(raised > max, max, raised)


@spells(GRADIENTS, torch.clamp_max, Tensor.clamp_max)
def _clamp_max(input: Tensor, max: Any) -> Tensor | None:
    return _clamp(input, max=max)


@spells(GRADIENTS, torch.std, Tensor.std)
def _deviation(input: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Its slope is 0 where all elements are equal."""
    variance: Tensor = input.var(*arguments, **options)
    return torch.where(variance == 0, 0, torch.where(variance == 0, 1, variance).sqrt())
