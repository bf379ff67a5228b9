"""What a step does: the loss, the optimizer and their numbers."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from graphshard.errors import InputError

CONTRASTIVE = "contrastive"
LOSSES = ("cross-entropy", "causal-lm", "mse", "bce", "span", CONTRASTIVE)
POOLINGS = "mean", "first"
OUTPUT_LOSS = "output:"
# Each optimizer's defaults in torch.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1e-3, "weight_decay": 0.0, "momentum": 0.0},
    "adamw": {"lr": 1e-3, "weight_decay": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8},
    "adagrad": {"lr": 1e-2, "weight_decay": 0.0, "eps": 1e-10},
}
# Factors by NAME, or as NAME=X.
Scales = Mapping[str, float] | str | Iterable[str | tuple[str, float]]
_MAX_LORA_RANK = 4096
_TUNING = {key for defaults in OPTIMIZERS.values() for key in defaults}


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
    lora: int | None = None
    lora_alpha: float | None = None
    lora_on: tuple[str, ...] = ()
    recompute: bool | None = None  # None leaves it to the planner, if that is called
    pooling: str | None = None
    head: int | None = None
    similarity_scale: float | None = None
    no_decay: tuple[str, ...] = ()
    lr_scale: tuple[tuple[str, float], ...] = ()

    def keywords(self) -> dict[str, Any]:
        """Those that give these settings."""
        unused = _TUNING - OPTIMIZERS[self.optimizer].keys()
        return {key: value for key, value in vars(self).items() if key not in unused}

    @classmethod
    def checked(
        cls,
        loss: str | None = None,
        optimizer: str = "adamw",
        accumulate: int = 1,
        clip_norm: float | None = None,
        amp: bool = False,
        zero: int = 3,
        seed: int = 0,
        label_smoothing: float = 0.0,
        lora: int | None = None,
        lora_alpha: float | None = None,
        lora_on: str | Iterable[str] = (),
        no_decay: str | Iterable[str] = (),
        lr_scale: Scales = (),
        recompute: bool | None = None,
        pooling: str | None = None,
        head: int | None = None,
        similarity_scale: float | None = None,
        **tuning: Any,
    ) -> "Settings":
        """`tuning` has those of the optimizer's numbers that are given."""
        clip_norm = None if clip_norm == math.inf else clip_norm
        optimizer = choice("--optimizer", optimizer, OPTIMIZERS)
        if clip_norm is not None and not amount("--clip-norm", clip_norm):
            raise InputError("--clip-norm is 0, which would stop all training: leave it out")
        if similarity_scale is not None and not amount("--similarity-scale", similarity_scale):
            raise InputError("--similarity-scale is 0, which would stop all training: leave it out")
        return cls(
            None if loss is None else _loss(str(loss).strip()),
            amount("--label-smoothing", label_smoothing, below=1),
            optimizer,
            count("--accumulate", accumulate),
            clip_norm and float(clip_norm),
            bool(amp),
            int(choice("--zero", zero, "123")),
            count("--seed", seed, least=0),
            recompute=None if recompute is None else bool(recompute),
            **_tuning(optimizer, tuning),
            **_lora(lora, lora_alpha, patterns("--lora-on", lora_on)),
            pooling=None if pooling is None else choice("--pooling", pooling, POOLINGS),
            head=None if head is None else count("--head", head),
            similarity_scale=similarity_scale and float(similarity_scale),
            no_decay=tuple(patterns("--no-decay", no_decay)),
            lr_scale=_scales(lr_scale),
        )


KEYWORDS = [field.name for field in fields(Settings)]


def given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if value is not None}


def clip_factor(limit: float | None, norm: float) -> float:
    """What torch's `clip_grad_norm_` multiplies the gradients by."""
    return min(1, (limit or math.inf) / (norm + 1e-6))


def _loss(text: str) -> str:
    if text.lower().startswith(OUTPUT_LOSS):
        return OUTPUT_LOSS + text[len(OUTPUT_LOSS) :].strip()
    return choice("--loss", text.replace("_", "-"), (*LOSSES, f"{OUTPUT_LOSS}NAME"))


def _tuning(optimizer: str, tuning: dict[str, Any]) -> dict[str, Any]:
    found = dict(OPTIMIZERS[optimizer])
    for key, value in tuning.items():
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


def _lora(rank: int | None, alpha: float | None, names: list[str]) -> dict[str, Any]:
    if rank is None:
        if names or alpha is not None:
            raise InputError(f"--lora-{'on' if names else 'alpha'} needs --lora RANK")
        return {}
    if isinstance(rank, bool) or count("--lora", rank) > _MAX_LORA_RANK:
        raise InputError(f"--lora is {rank!r}: give a rank from 1 to {_MAX_LORA_RANK:,}, such as 8")
    if not (alpha := amount("--lora-alpha", 2 * rank if alpha is None else alpha)):
        raise InputError("--lora-alpha is 0, which would stop all training: leave it out")
    return {"lora": int(rank), "lora_alpha": alpha, "lora_on": tuple(names)}


def _scales(given: Scales) -> tuple[tuple[str, float], ...]:
    def read(entry: object) -> tuple[str, float]:
        with suppress(ValueError):
            if isinstance(entry, str):
                name, number = entry.rsplit("=", 1)
                entry = name.strip(), float(number)
        match entry:
            case str(name), factor:
                return name, amount(f"--lr-scale of {name!r}", factor)
        raise InputError(f"--lr-scale is {entry!r}: give NAME=X, such as classifier=10")

    if isinstance(given, Mapping):
        return tuple(map(read, given.items()))
    return tuple(map(read, _several(given)))


def patterns(flag: str, given: str | Iterable[str]) -> list[str]:
    names = _several(given)
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise InputError(
            f"{flag} is {wrong[0]!r}: give the name of a weight or a module, or a glob"
        )
    return names


def _several(given: object) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def choice(flag: str, value: object, choices: Collection[str]) -> str:
    if (name := str(value).strip().lower()) not in list(choices):
        raise InputError(f"{flag} is {value!r}: choose one of {', '.join(choices)}")
    return name


def count(flag: str, value: object, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) < 2**63:
        raise InputError(f"{flag} is {value!r}: give a whole number from {least} up")
    return int(value)


def amount(flag: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        limit = "up" if below == math.inf else f"to below {below}"
        raise InputError(f"{flag} is {value!r}: give a finite number from 0 {limit}")
    return float(value)
