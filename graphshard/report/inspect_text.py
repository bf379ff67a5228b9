"""An inspection as plain text."""

import re
from collections.abc import Sequence

from rich.filesize import decimal

from graphshard.report.inspect import DimensionInfo, Inspection, TensorInfo, WeightInfo
from graphshard.report.words import as_table, grouped


def inspection_text(report: Inspection) -> str:
    ends = [*_tensors("input", report.inputs), *_tensors("output", report.outputs)]
    dimensions = [["dimension", "size", "count", "split by", "weights", "as in"]]
    dimensions += map(_dimension, report.dimensions)
    weights = [["weight", "count", "type", "shape", "bytes", "stored as"]]
    weights += map(_weights, grouped(report.weights, lambda w: (_pattern(_path(w)), *w.shape)))
    weights.append(["all", "", "", "", decimal(report.weight_bytes), ""])
    missing = [[each.op, str(each.count), each.reason] for each in report.ops_without_rule]
    ops = as_table([["op without a rule", "count", "why"], *missing])
    sections = as_table(ends), as_table(dimensions), as_table(weights)
    return "\n\n".join([*sections, ops if missing else "every op has a rule"])


def _pattern(name: str) -> str:
    """The same for a name in each layer."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def _shape(sizes: Sequence[int | str] | None) -> str:
    return "?" if sizes is None else f"[{', '.join(map(str, sizes))}]"


def _tensors(role: str, tensors: Sequence[TensorInfo]) -> list[list[str]]:
    return [
        [
            role,
            first.name + f" and {len(more)} alike" * bool(more),
            first.dtype or "?",
            _shape(first.shape),
        ]
        for first, *more in grouped(tensors, lambda tensor: _pattern(tensor.name))
    ]


def _dimension(each: DimensionInfo) -> list[str]:
    how = each.axis or ("--shard, with a gather" if each.kind == "whole" else "--shard")
    held = decimal(each.weight_bytes) if each.weight_bytes else ""
    return [each.kind, str(each.size), str(each.count), how, held, each.example]


def _path(weight: WeightInfo) -> str:
    return " = ".join(weight.paths) or weight.name


def _weights(alike: Sequence[WeightInfo]) -> list[str]:
    first = alike[0]
    stored = (
        "" if first.name in (first.paths or [first.name]) else f"{first.name} {_shape(first.shape)}"
    )
    total = decimal(sum(weight.bytes for weight in alike))
    return [
        _path(first),
        str(len(alike)),
        first.dtype or "?",
        _shape(first.torch_shape),
        total,
        stored,
    ]
