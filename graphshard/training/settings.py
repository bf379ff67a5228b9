"""What a step does: the loss, the optimizer and their numbers."""

import math
import numbers
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from graphshard.errors import InputError

LOSSES = ("cross-entropy", "causal-lm", "mse", "bce", "span")
OUTPUT_LOSS = "output:"
# Each optimizer's defaults in torch.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1e-3, "weight_decay": 0.0, "momentum": 0.0},
    "adamw": {"lr": 1e-3, "weight_decay": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8},
    "adagrad": {"lr": 1e-2, "weight_decay": 0.0, "eps": 1e-10},
}


@dataclass(frozen=True)
class Settings:
    loss: str | None  # None stands for that of the model's task
    label_smoothing: float
    optimizer: str
    accumulate: int
    clip_norm: float | None
    amp: bool
    zero: int
    seed: int
    lr: float
    weight_decay: float
    momentum: float = 0.0
    betas: tuple[float, float] = (0.0, 0.0)
    eps: float = 0.0

    @classmethod
    def checked(
        cls,
        loss: str | None,
        optimizer: str,
        accumulate: int,
        clip_norm: float | None,
        amp: bool,
        zero: int,
        seed: int,
        label_smoothing: float = 0.0,
        **tuning: Any,
    ) -> "Settings":
        """`tuning` has the optimizer's numbers, with None for a default."""
        optimizer = choice("--optimizer", optimizer, OPTIMIZERS)
        if clip_norm is not None and not amount("--clip-norm", clip_norm):
            raise InputError("--clip-norm is 0, which would stop all training: leave it out")
        return cls(
            None if loss is None else _loss(str(loss).strip()),
            amount("--label-smoothing", label_smoothing, below=1),
            optimizer,
            count("--accumulate", accumulate),
            clip_norm and float(clip_norm),
            bool(amp),
            int(choice("--zero", zero, "123")),
            count("--seed", seed, least=0),
            **_tuning(optimizer, {key: v for key, v in tuning.items() if v is not None}),
        )


def clip_factor(limit: float | None, norm: float) -> float:
    """What torch's `clip_grad_norm_` multiplies the gradients by."""
    return min(1, (limit or math.inf) / (norm + 1e-6))


def _loss(text: str) -> str:
    if text.lower().startswith(OUTPUT_LOSS):
        return OUTPUT_LOSS + text[len(OUTPUT_LOSS) :].strip()
    return choice("--loss", text.replace("_", "-"), (*LOSSES, f"{OUTPUT_LOSS}NAME"))


def _tuning(optimizer: str, given: dict[str, Any]) -> dict[str, Any]:
    found = dict(OPTIMIZERS[optimizer])
    for key, value in given.items():
        flag = f"--{key.replace('_', '-')}"
        if key not in found:
            raise InputError(f"the optimizer {optimizer} takes no {flag}: leave it out")
        if key != "betas":
            found[key] = amount(flag, value)
        elif isinstance(value, tuple | list) and len(value) == 2:
            found[key] = tuple(amount(flag, beta, below=1) for beta in value)
        else:
            raise InputError(f"{flag} is {value!r}: give two numbers, such as 0.9 0.999")
    return found


def choice(flag: str, given: object, choices: Collection[str]) -> str:
    if (name := str(given).strip().lower()) not in list(choices):
        raise InputError(f"{flag} is {given!r}: choose one of {', '.join(choices)}")
    return name


def count(flag: str, given: object, least: int = 1) -> int:
    if not isinstance(given, numbers.Integral) or not least <= int(given) < 2**63:
        raise InputError(f"{flag} is {given!r}: give a whole number from {least} up")
    return int(given)


def amount(flag: str, given: object, below: float = math.inf) -> float:
    if not isinstance(given, numbers.Real) or not 0 <= float(given) < below:
        limit = "up" if below == math.inf else f"to below {below}"
        raise InputError(f"{flag} is {given!r}: give a finite number from 0 {limit}")
    return float(given)
