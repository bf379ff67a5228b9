"""A real run of the module, whose random numbers a graph can draw too."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from graphshard.errors import InputError

#: Every random op takes these words in turn, and starts over at the end.
WORDS = np.random.default_rng(0).integers(0, 2**32, 4093, np.uint32)
_JITTER = 4  # in units of the last place
# Ops whose rounding depends on the order of a sum.
_SUMS = ("mm", "conv", "norm", "sum", "mean", "softmax", "attention")


def _uniform(like: Tensor) -> Tensor:
    numbers = (np.resize(~WORDS, tuple(like.shape)) >> 8).astype(np.float32) * 2**-24
    return torch.tensor(numbers, device=like.device)


def _normal(like: Tensor) -> Tensor:
    uniform = _uniform(like)
    return (-2 * (1 - uniform).log()).sqrt() * (math.tau * uniform).cos()


def _bernoulli(y: Tensor, x: Tensor, p: Any = 0.5) -> Tensor:
    return _uniform(y) < p


def _between(y: Tensor, low: float, high: float) -> Tensor:
    return _uniform(y) * (high - low) + low


def _integers(y: Tensor, *arguments: Any) -> Tensor:
    low, high = [0, *(x for x in arguments if isinstance(x, int))][-2:]
    return _between(y, low, high).floor()


def _rrelu(
    y: Tensor, x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, *rest: Any
) -> Tensor:
    slopes = torch.where(x <= 0, _between(y, lower, upper), 1)
    return x * noise.copy_(slopes)


# The numbers for a random op, from its result and its arguments.
_DRAWS: dict[str, Callable[..., Tensor]] = {
    "bernoulli": lambda y, x, p=None: _bernoulli(y, x, x if p is None else p),
    "bernoulli_": _bernoulli,
    "exponential_": lambda y, x, rate=1.0: -_uniform(y).log() / rate,
    "normal": lambda y, mean, std=1.0, *size: _normal(y) * std + mean,
    "normal_": lambda y, x, mean=0.0, std=1.0: _normal(y) * std + mean,
    "rrelu_with_noise": _rrelu,
    "uniform_": lambda y, x, low=0.0, high=1.0: _between(y, low, high),
    **dict.fromkeys(("rand", "rand_like"), lambda y, *_: _uniform(y)),
    **dict.fromkeys(("randint", "randint_like"), _integers),
    **dict.fromkeys(("randn", "randn_like"), lambda y, *_: _normal(y)),
}


class FixedDraws(TorchDispatchMode):
    """With `jitter`, sums also round otherwise, which shows how much rounding can change."""

    def __init__(self, jitter: bool = False) -> None:
        super().__init__()
        self._jitter = torch.Generator().manual_seed(0) if jitter else None

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = func.overloadpacket.__name__
        may_draw = torch.Tag.nondeterministic_seeded in func.tags
        state = torch.get_rng_state() if may_draw else None
        result = func(*args, **(kwargs or {}))
        if state is not None and not state.equal(torch.get_rng_state()):
            if name not in _DRAWS:
                raise InputError(f"it draws random numbers with {name}, which cannot be compared")
            result.copy_(_DRAWS[name](result, *args))
        elif self._jitter and any(word in name for word in _SUMS):
            for y in result if isinstance(result, tuple) else [result]:
                if isinstance(y, Tensor) and y.is_floating_point():
                    noise = torch.randn(y.shape, generator=self._jitter).to(y)
                    y.addcmul_(y, noise, value=_JITTER * torch.finfo(y.dtype).eps)
        return result
