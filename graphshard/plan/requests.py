"""Which mesh axes a plan's entries put on each dimension of the values that they name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from graphshard.analysis.layers import STYLES, Layers
from graphshard.errors import InputError
from graphshard.graph.torch_names import owner
from graphshard.plan.names import Names, Target
from graphshard.plan.syntax import Entry, Plan
from graphshard.rules.op_sharding import shardable_shape
from graphshard.sharding import Mesh
from graphshard.sharding.spec import parse_axes
from graphshard.spelling import Match

Axes = list[tuple[str, ...]]
# One way to understand an entry: its targets, each with its axes unless the spec does not fit.
_Reading = list[tuple[Target, Axes | None]]


class AxisRequest(NamedTuple):
    entry: Entry
    exact: bool
    axes: Axes


def resolve(
    plan: Plan,
    names: Names,
    layers: Layers,
    style_axis: Callable[[Mesh], str],
    warn: Callable[[str], None],
) -> dict[ir.Value, AxisRequest]:
    """An exact name outranks a glob. Other disagreements are errors."""
    requests: defaultdict[ir.Value, list[AxisRequest]] = defaultdict(list)
    for entry in plan.entries:
        match = names.match(entry.name)
        try:
            reading = _Reader(entry, plan.mesh, names, layers, style_axis).read(match)
        except InputError as error:
            raise InputError(f"{entry}: {error}") from None
        _report_misfits(entry, reading, warn)
        for target, axes in reading:
            if axes is not None:
                requests[target.value].append(AxisRequest(entry, match.exact, axes))
    return {value: _agreed(value, rivals) for value, rivals in requests.items()}


def _agreed(value: ir.Value, requests: list[AxisRequest]) -> AxisRequest:
    first, *others = [request for request in requests if request.exact] or requests
    for other in others:
        if other.axes != first.axes:
            raise InputError(
                f"{first.entry} and {other.entry} disagree about {value.name!r}: drop one"
            )
    return first


def _report_misfits(entry: Entry, reading: _Reading, warn: Callable[[str], None]) -> None:
    if not reading:
        warn(f"skipped {entry}: what it names is unused, or is folded into other values")
    misfits = [target for target, axes in reading if axes is None]
    if not misfits:
        return
    target, more = misfits[0], f" (and {len(misfits) - 1} more)" * (len(misfits) > 1)
    named = target.parameter or target.name == target.value.name
    what = f"{target.name!r}" if named else f"{target.value.name!r} of {target.name!r}"
    if entry.word in STYLES:
        why = "is no linear, embedding or convolution layer, nor the weight of one"
        advice = "name such layers"
    elif (shape := shardable_shape(target.value)) is None:
        why, advice = "is no numeric tensor of known rank", "drop the entry"
    else:
        sizes = [shape[dim] for dim in target.parameter.dims] if target.parameter else list(shape)
        why, advice = f"has shape {sizes}", "give one entry a dimension"
    if not entry.optional:
        raise InputError(
            f"{entry} does not fit {what}{more}, which {why}: {advice}, "
            "or end the spec in ? to skip it"
        )
    warn(f"skipped {entry} for {what}{more}, which {why}")


class _Reader:
    def __init__(
        self,
        entry: Entry,
        mesh: Mesh,
        names: Names,
        layers: Layers,
        style_axis: Callable[[Mesh], str],
    ) -> None:
        self._entry, self._mesh, self._names, self._layers = entry, mesh, names, layers
        self._style_axis = style_axis

    def read(self, match: Match) -> _Reading:
        """The first reading that fits anything."""
        readings = self._styled(match) if self._entry.word in STYLES else self._spelled(match)
        found = list(filter(None, readings))
        fitting = (each for each in found if any(axes is not None for _, axes in each))
        return next(fitting, found[0] if found else [])

    def _spelled(self, match: Match) -> Iterator[_Reading]:
        names, modules = self._names, self._names.modules(match.names)
        parse_axes(self._entry.word, self._mesh, 0)  # a bad spec is an error whatever it names
        tensors = self._fit(names.tensors(match.names))
        if match.exact or not modules:
            yield tensors
        if modules:
            # A glob that names modules does not also mean all that is inside them.
            border = [pair for pair in tensors if _is_border(pair[0].value)]
            yield [pair for module in modules for pair in self._module(module)] + border
            yield tensors

    def _module(self, path: str) -> _Reading:
        outputs = self._fit(self._names.outputs(path))
        outputs = [pair for pair in outputs if pair[1] is not None] or outputs
        whole = self._names.parameters(path) if self._entry.word == "replicate" else []
        return outputs + self._fit(whole)

    def _fit(self, targets: Iterable[Target]) -> _Reading:
        return [(target, self._axes(target)) for target in targets]

    def _axes(self, target: Target) -> Axes | None:
        if (shape := shardable_shape(target.value)) is None:
            return None
        dims = target.parameter.dims if target.parameter else range(len(shape))
        if (axes := parse_axes(self._entry.word, self._mesh, len(dims))) is None:
            return None
        stored = dict(zip(dims, axes, strict=True))
        return [stored.get(dim, ()) for dim in range(len(shape))]

    def _styled(self, match: Match) -> Iterator[_Reading]:
        axis, names = self._style_axis(self._mesh), self._names
        modules = [name for name in match.names if name in names.torch.modules]
        targets = names.tensors([*(f"{module}.weight" for module in modules), *match.names])
        reading = [(target, self._style(target, axis)) for target in targets]
        # A glob passes over norms, activations and whatever else lies between the layers.
        yield [pair for pair in reading if pair[1] is not None]
        yield reading or [(output, None) for module in modules for output in names.outputs(module)]

    def _style(self, target: Target, axis: str) -> Axes | None:
        colwise = self._entry.word == "colwise"
        shape = shardable_shape(target.value) or ()
        if len(shape) == 1 and target.name.endswith(".bias"):
            weights = self._names.tensors([f"{owner(target.name)}.weight"])
            follows = any(self._layers.of(weight.value) for weight in weights)
            return [(axis,) if colwise else ()] if follows else None
        table = target.parameter is not None and target.parameter.table
        layer = self._layers.of(target.value, table=table)
        if layer is None or (split := layer.colwise if colwise else layer.rowwise) is None:
            return None
        return [(axis,) if dim == split else () for dim in range(len(shape))]


def _is_border(value: ir.Value) -> bool:
    return value.is_graph_input() or value.is_graph_output()
