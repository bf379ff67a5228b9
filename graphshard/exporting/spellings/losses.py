"""Losses whose options the exporter drops, or that it cannot trace."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from graphshard.exporting.spellings.table import GRADIENTS, RESULTS, spells


def _reduced(
    losses: Tensor,
    reduction: str,
    size_average: bool | None = None,
    reduce: bool | None = None,
    shares: Tensor | None = None,
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    if reduction == "mean":
        return losses.mean() if shares is None else losses.sum() / shares.sum()
    return {"none": losses, "sum": losses.sum()}[reduction]


@spells(RESULTS, functional.cross_entropy)
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    if not label_smoothing and not target.is_floating_point():
        return None
    dim = min(1, input.ndim - 1)
    surprise = -input.log_softmax(dim)
    weighted = (
        surprise if weight is None else surprise * weight.reshape(-1, *[1] * (input.ndim - 2))
    )
    if target.is_floating_point():
        smooth = target * (1 - label_smoothing) + label_smoothing / input.shape[dim]
        losses = (weighted * smooth).sum(dim)
        shares = None
    else:
        counts = target != ignore_index
        classes = torch.where(counts, target, 0)
        own = weighted.gather(dim, classes.unsqueeze(dim)).squeeze(dim)
        losses = own * (1 - label_smoothing) + weighted.mean(dim) * label_smoothing
        losses = torch.where(counts, losses, 0)
        shares = counts.to(input.dtype) * (1 if weight is None else weight[classes])
    return _reduced(losses, reduction, size_average, reduce, shares)


@spells(GRADIENTS, functional.binary_cross_entropy)
def _binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """torch keeps the slope finite at chances of 0 and 1."""
    chance = input.detach()
    slope = (chance - target.detach()) / (chance * (1 - chance)).clamp(min=1e-12)
    losses = functional.binary_cross_entropy(chance, target, reduction="none")
    losses = losses + (input - chance) * slope
    return _reduced(losses if weight is None else losses * weight, reduction, size_average, reduce)


@spells(RESULTS, functional.gaussian_nll_loss)
def _gaussian(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """A negative variance, which torch refuses, gives NaN."""
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = var.unsqueeze(-1) if var.ndim < input.ndim else var
    fixed = var.detach()
    var = torch.where(fixed < 0, math.nan, fixed.clamp(min=eps)) + (var - fixed)
    losses = (var.log() + (input - target) ** 2 / var + full * math.log(math.tau)) / 2
    return _reduced(losses, reduction)


@spells(RESULTS, functional.multilabel_margin_loss)
def _multilabel_margin(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    listed = (target < 0).long().cumsum(-1) == 0  # a row's labels end at its first -1
    labels = torch.where(listed, target, 0)
    is_label = torch.zeros_like(labels).scatter_add(-1, labels, listed.long()) > 0
    margins = (1 - input.gather(-1, labels).unsqueeze(-1) + input.unsqueeze(-2)).relu()
    counted = torch.where(listed.unsqueeze(-1) & ~is_label.unsqueeze(-2), margins, 0)
    return _reduced(counted.sum((-2, -1)) / input.shape[-1], reduction, size_average, reduce)
