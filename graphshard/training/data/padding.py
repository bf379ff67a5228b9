"""The masks and positions of a batch: what a decoder's are by default, and what a kernel takes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.facts import is_floating, reached, shape_of
from graphshard.graph.op import Op, op_name
from graphshard.passes.training.add_loss import IGNORED_LABEL
from graphshard.rules.contrib import grouped_attention as gqa
from graphshard.runtime.values import Array
from graphshard.training.compile.cache import POSITIONS, Cache

_GROUPED = "com.microsoft.GroupQueryAttention"
# The operand that may give an op one length for each row.
_LENGTHS = {
    _GROUPED: gqa.LENGTHS,
    "com.microsoft.Attention": 3,
    "com.microsoft.QAttention": 5,
    "com.microsoft.MultiHeadAttention": 4,
}


class Padding:
    def __init__(self, graph: ir.Graph, cache: Cache) -> None:
        self._cache = cache
        matrices = {v.name or "" for v in graph.inputs if len(shape_of(v) or ()) == 2}
        #: The inputs that a batch may lack.
        self.optional = {cache.mask, POSITIONS} & matrices if cache.pasts else set()
        self._counted: dict[str, str] = {}  # masks of which an op learns only each row's sum
        self._started: set[str] = set()  # positions of which it reads only the first
        self._window = math.inf  # the narrowest
        self._longest = math.inf  # the rows of the shortest rotary table
        for op in map(Op, graph.all_nodes()):
            at, grouped = _LENGTHS.get(op_name(op.node)), op_name(op.node) == _GROUPED
            if at and op.has(at) and (grouped or len(shape_of(op.input(at)) or ()) == 1):
                masks = (name for name in _sources(op.input(at)) if "mask" in name.lower())
                self._counted |= dict.fromkeys(matrices.intersection(masks), op.type)
            if grouped and (window := op.attribute("local_window_size", -1)) >= 0:
                self._window = min(self._window, window)
            angles = shape_of(op.input(gqa.COSINES)) if grouped and op.has(gqa.COSINES) else None
            if angles and isinstance(angles[0], int):
                self._longest = min(self._longest, angles[0])
            if grouped and op.has(gqa.POSITIONS):
                self._started |= {POSITIONS}.intersection(_sources(op.input(gqa.POSITIONS)))

    def defaults(self, ids: Array) -> dict[str, Array]:
        """As in transformers: no token is padding, and every row counts from 0."""
        shape = ids.shape[:-1] if ids.dtype.kind == "f" and ids.ndim > 2 else ids.shape
        ones = np.ones(shape, np.int64)
        made = {self._cache.mask: ones, POSITIONS: ones.cumsum(-1).reshape(shape) - 1}
        return {name: made[name] for name in self.optional}

    def refuse_pasts(self, batch: Mapping[str, Any], where: str) -> None:
        for name in self._cache.pasts:
            if name in batch and np.asarray(batch[name]).any():
                raise InputError(
                    f"{where} has {name!r}, but training starts with an empty cache: "
                    "give whole sequences, and no pasts"
                )

    def check(self, inputs: Mapping[str, Array], labels: Array | None) -> None:
        for name in filter(inputs.__contains__, self._counted):
            mask, op = inputs[name], self._counted[name]
            if mask.shape[-1] > self._longest:
                raise InputError(
                    f"{name!r} has rows of {mask.shape[-1]} tokens, but this model has rotary "
                    f"angles for only {self._longest}"
                )
            lengths = np.count_nonzero(mask, axis=-1)[..., None]
            if not np.array_equal(mask, np.arange(mask.shape[-1]) < lengths):
                raise InputError(
                    f"{name!r} has a row that is not ones and then zeros, but this model's {op} "
                    "knows only each row's length: pad on the right"
                )
            if op == "GroupQueryAttention" and not lengths.all():
                raise InputError(f"{name!r} has a row of zeros, but {op} needs a token in each")
            # There, onnxruntime's kernels differ in where they put a padded query's window.
            unsure = (mask == 0) & (np.arange(mask.shape[-1]) >= self._window)
            by_token = labels is not None and labels.shape[: mask.ndim] == mask.shape
            if labels is not None and by_token and (labels[unsure] != IGNORED_LABEL).any():
                raise InputError(
                    f"a padded token has a label, but this model's {op} has a sliding window, "
                    f"past which padding gives no defined result: label it {IGNORED_LABEL}"
                )
        for name in filter(inputs.__contains__, self._started):
            positions, mask = inputs[name], inputs.get(self._cache.mask, np.ones(()))
            if ((positions != np.arange(positions.shape[-1])) * mask).any():
                raise InputError(
                    f"{name!r} has a row that is not 0, 1, 2, ..., but this model's "
                    "GroupQueryAttention counts all rows alike: leave it out"
                )


def _sources(start: ir.Value) -> Iterator[str]:
    """The inputs whose elements an integer value is computed from."""

    def operands(value: ir.Value) -> list[ir.Value]:
        if not (node := value.producer()) or op_name(node) in ("Shape", "Size"):
            return []
        return [v for v in node.inputs if v and not (node.domain and is_floating(v))]

    return (value.name or "" for value in reached([start], operands) if value.is_graph_input())
