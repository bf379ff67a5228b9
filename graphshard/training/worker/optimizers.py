"""The optimizers, as functions of a shard of any shape.

Each takes the weight, its gradient and its state, and returns the weight and the state. On the host
they run on numpy arrays, in place. For an accelerator they are traced into an ONNX graph.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from graphshard.training.settings import Settings

Tensor: TypeAlias = Any  # has + - * / and ** 0.5
Numbers = SimpleNamespace  # those of `numbers_of`, as scalar tensors
UpdateRule = Callable[..., Sequence[Tensor]]


def sgd(n: Numbers, w: Tensor, g: Tensor) -> Sequence[Tensor]:
    step = _decayed(n, w, g)
    step *= n.lr
    w -= step
    return [w]


def sgd_with_momentum(n: Numbers, w: Tensor, g: Tensor, buffer: Tensor) -> Sequence[Tensor]:
    buffer *= n.momentum
    buffer += _decayed(n, w, g)
    w -= buffer * n.lr
    return w, buffer


def adagrad(n: Numbers, w: Tensor, g: Tensor, squares: Tensor) -> Sequence[Tensor]:
    step = _decayed(n, w, g)
    squares += step * step
    step /= squares**0.5 + n.eps
    step *= n.lr
    w -= step
    return w, squares


def adamw(
    n: Numbers, w: Tensor, g: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor
) -> Sequence[Tensor]:
    exp_avg *= n.beta1
    exp_avg += g * n.gain1
    step = g * n.gain2
    step *= step
    exp_avg_sq *= n.beta2
    exp_avg_sq += step
    step = exp_avg_sq**0.5
    step += n.eps
    step = exp_avg / step
    step *= n.lr
    w *= n.shrink
    w -= step
    return w, exp_avg, exp_avg_sq


def _decayed(n: Numbers, w: Tensor, g: Tensor) -> Tensor:
    total = g * n.factor
    total += w * n.weight_decay
    return total


class Optimizer(NamedTuple):
    rule: UpdateRule
    state: tuple[str, ...]  # as torch and checkpoints name it


def optimizer_of(settings: Settings) -> Optimizer:
    if settings.momentum:
        return Optimizer(sgd_with_momentum, ("momentum_buffer",))
    return {
        "sgd": Optimizer(sgd, ()),
        "adagrad": Optimizer(adagrad, ("sum",)),
        "adamw": Optimizer(adamw, ("exp_avg", "exp_avg_sq")),
    }[settings.optimizer]


class ParameterGroup(NamedTuple):
    lr_scale: float = 1.0
    decays: bool = True


def numbers_of(
    settings: Settings, group: ParameterGroup, lr: float, update: int, factor: float
) -> dict[str, float]:
    """What the rule reads in update number `update`, from 1, for `factor` times the gradient."""
    lr, decay = lr * group.lr_scale, settings.weight_decay * group.decays
    if settings.optimizer != "adamw":
        fixed = {"weight_decay": decay, "momentum": settings.momentum, "eps": settings.eps}
        return {"lr": lr, "factor": factor} | fixed
    beta1, beta2 = settings.betas
    root_correction = (1 - beta2**update) ** 0.5
    return {
        "beta1": beta1,
        "beta2": beta2,
        "gain1": factor * (1 - beta1),
        "gain2": factor * (1 - beta2) ** 0.5,
        "lr": lr * root_correction / (1 - beta1**update),
        "eps": settings.eps * root_correction,
        "shrink": 1 - lr * decay,
    }
