"""Layers that the exporter computes wrongly, or in a form that has no gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graphshard.exporting.spellings.table import RESULTS, Spelling, spells


@spells(RESULTS, functional.instance_norm)
def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if running_mean is None or running_var is None:
        return None
    if not use_input_stats:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    mean, variance = _moments(input.detach(), range(2, input.ndim))
    running_mean.add_((mean.mean(0) - running_mean) * momentum)
    running_var.add_((variance.mean(0) - running_var) * momentum)
    return functional.instance_norm(input, weight=weight, bias=bias, eps=eps)


def cumulative_batch_norm(norm: Any, input: Tensor) -> Tensor:
    """A BatchNorm with `momentum=None` in training mode: its statistics are plain averages."""
    seen = norm.num_batches_tracked.add_(1).to(norm.running_mean.dtype)
    mean, variance = _moments(input.detach(), [0, *range(2, input.ndim)])
    norm.running_mean.add_((mean - norm.running_mean) / seen)
    norm.running_var.add_((variance - norm.running_var) / seen)
    return functional.batch_norm(input, None, None, norm.weight, norm.bias, True, eps=norm.eps)


def _moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the unbiased variance."""
    return x.mean(list(dims)), x.var(list(dims))


@spells(RESULTS, functional.rrelu)
def _rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    share = torch.rand_like(input) if training else 0.5
    result = torch.where(input > 0, input, input * (lower + (upper - lower) * share))
    return input.copy_(result) if inplace else result


@spells(RESULTS, functional.embedding_bag)
def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor | None:
    """The exporter writes a Loop over the bags."""
    if scale_grad_by_freq or (offsets is not None and mode == "max"):
        return None
    rows = functional.embedding(input, weight, padding_idx, max_norm, norm_type)
    padding = -1 if padding_idx is None else padding_idx % len(weight)
    counts = (input != padding).unsqueeze(-1)
    if mode == "max":
        largest = torch.where(counts, rows, -math.inf).max(1).values
        return torch.where(counts.any(1), largest, 0)
    shares = counts.to(rows.dtype)
    rows = rows * (shares if per_sample_weights is None else shares * per_sample_weights[..., None])
    total = _bag_sums(rows, offsets)
    if mode == "mean":
        total = total / _bag_sums(shares, offsets).clamp(min=1)
    return total[:-1] if include_last_offset and offsets is not None else total


def _bag_sums(rows: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None:
        return rows.sum(1)
    offsets, (count, width) = offsets.long(), rows.shape
    starts = offsets.new_zeros(count + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    bags = (starts.cumsum(0)[:-1] - 1).unsqueeze(1).expand_as(rows)
    return rows.new_zeros(offsets.shape[0], width).scatter_add(0, bags, rows)


def _average_pool(pool: Spelling, rank: int) -> Spelling:
    def spelling(
        input: Tensor,
        kernel_size: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        if divisor_override is None:
            return None
        if ceil_mode:
            raise NotImplementedError("an average pool has both divisor_override and ceil_mode")
        sides = [kernel_size] if isinstance(kernel_size, int) else kernel_size
        window = math.prod(sides) ** (rank // len(sides))
        return pool(input, kernel_size, stride, padding) * (window / divisor_override)

    return spelling


spells(RESULTS, functional.avg_pool2d)(_average_pool(functional.avg_pool2d, 2))
spells(RESULTS, functional.avg_pool3d)(_average_pool(functional.avg_pool3d, 3))


@spells(RESULTS, torch.logcumsumexp, Tensor.logcumsumexp)
def _log_cumulative_sum(input: Tensor, dim: int) -> Tensor | None:
    """A scan that doubles its reach. The exporter's one shift for all elements underflows."""
    if not input.ndim:
        return None
    x, length = input.movedim(dim, -1), input.shape[dim]
    for step in range(length.bit_length() if type(length) is int else 31):
        earlier = torch.arange(length, device=x.device) - 2**step
        x = torch.where(earlier < 0, x, x.logaddexp(x.index_select(-1, earlier.clamp(min=0))))
    return x.movedim(-1, dim)
