"""`explain --why`: from a value's spec back to the plan."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.causes import KEY, Cause, Causes, Move, Tensor, Why
from graphshard.format.sharded import ShardedModel
from graphshard.format.stages import AXIS, makers
from graphshard.spelling import Spellings

MAX_VALUES = 256  # that one glob may name
_SENTENCES = {
    Why.ENTRY: "the plan's entry {detail} asks for it",
    Why.ANNOTATION: "the model's own annotations ask for it",
    Why.STRATEGY: "the strategy of {axis} splits {detail}",
    Why.MADE: "{node} makes it from {after}",
    Why.SUMMED: "{node} reduces a dimension that is split in {after}",
    Why.GATHERED: "{node} needs {after} gathered",
    Why.REDUCED: "{node} makes it once the ranks have combined their parts of {after}",
    Why.FEEDS: "{node} reads it to make {after}",
    Why.MEETS: "{node} reads it beside {after}",
    Why.NEEDED: "{node} needs it whole",
    Why.SHARED: "its uses share no split: {node} takes it otherwise than the rest",
}


@dataclass(frozen=True)
class WhyStep:
    """Why `value` is in `state` along an axis. It is "wished" if a split only passed through."""

    value: str
    spec: str
    state: str
    why: str
    node: str
    text: str


@dataclass(frozen=True)
class Account:
    """For each mesh axis, `steps` lead from the value back to what caused its spec."""

    value: str
    spec: str
    about: str
    steps: dict[str, list[WhyStep]]
    moves: list[str]


@dataclass(frozen=True)
class Answer:
    """`folded` holds those of the named values that the sharded model has no tensor for."""

    values: list[Account]
    folded: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `explain --why VALUE --json` prints."""
        return asdict(self)


class Teller:
    """Puts the causes that a sharded model has stored into words."""

    def __init__(self, model: ShardedModel) -> None:
        graph, manifest = model.proto.graph, model.manifest
        try:
            stored = Causes.from_json(ops.metadata(model.proto)[KEY])
        except (LookupError, TypeError, ValueError, RecursionError):
            raise InputError(
                f"{model.path} has lost the record of why its values are split: rewrite it"
            ) from None
        self.tensors = {tensor.name: tensor for tensor in stored.tensors}
        self.axes = [axis for axis, size in manifest.mesh.items() if size > 1 and axis != AXIS]
        self.stages = makers(graph) | {weight.name: weight.stages for weight in manifest.weights}
        self._folded = stored.folded

    def answer(self, typed: str) -> Answer:
        """`typed` names values, torch parameters, modules or nodes, as a plan's NAME does."""
        named: defaultdict[str, list[Tensor]] = defaultdict(list)
        for tensor in self.tensors.values():
            for name in (tensor.name, *tensor.aliases):
                named[name].append(tensor)
        taken = {*named, *self._folded}
        for tensor in self.tensors.values():
            for name in (name for name in (tensor.node, tensor.module) if name not in taken):
                named[name].append(tensor)
        names = Spellings([*named, *self._folded]).match(typed).names
        found = dict.fromkeys(tensor for name in names for tensor in named.get(name, ()))
        if len(found) > MAX_VALUES:
            raise InputError(f"{typed!r} names {len(found):,} values: name at most {MAX_VALUES}")
        return Answer(list(map(self._account, found)), [n for n in names if n not in named])

    def _account(self, tensor: Tensor) -> Account:
        steps = {axis: self._steps(tensor, axis) for axis in self.axes}
        return Account(tensor.name, tensor.spec, self.about(tensor), steps, self.moves(tensor))

    def _steps(self, tensor: Tensor, axis: str) -> list[WhyStep]:
        if (last := tensor.causes.get(axis)) is None:
            return [self.without_cause(tensor, axis)]
        return [self.step(cause, axis) for cause in last.chain()]

    def step(self, cause: Cause, axis: str) -> WhyStep:
        text = _SENTENCES[cause.why].format(
            axis=axis,
            node=_node(cause),
            detail=cause.detail or f"the work of {_node(cause)}",
            after=cause.after and repr(cause.after.value),
        )
        if cause.why is Why.GATHERED and cause.detail:
            text += f": {cause.detail}"
        tensor = self.tensors.get(cause.value)
        state = _state(tensor, axis) if tensor and tensor.causes.get(axis) is cause else "wished"
        return WhyStep(
            cause.value, tensor.spec if tensor else "", state, str(cause.why), cause.node, text
        )

    def without_cause(self, tensor: Tensor, axis: str) -> WhyStep:
        if (state := _state(tensor, axis)) != "whole":
            text = "that is the cheapest form for the nodes around it"
        elif tensor.node:
            text = f"nothing in the plan splits the work of {_node(tensor)} over {axis}"
        else:
            text = f"nothing in the plan asks for it in shards over {axis}"
        return WhyStep(tensor.name, tensor.spec, state, "default", tensor.node, text)

    def about(self, tensor: Tensor) -> str:
        aliases = " = ".join(n + " (transposed)" * (n in tensor.transposed) for n in tensor.aliases)
        stages = ", ".join(map(str, self.stages.get(tensor.name, ())))
        parts = (
            tensor.role + (tensor.node and f" made by {_node(tensor)}"),
            aliases and f"from {aliases}",
            tensor.module and f"in {tensor.module}",
            stages and f"on stage {stages}",
        )
        return ", ".join(filter(None, parts))

    def moves(self, tensor: Tensor) -> list[str]:
        return [
            f"becomes {move.spec}{move.node and f' at {_node(move)}'}: {move.reason}"
            for move in tensor.moves
        ]


def _state(tensor: Tensor, axis: str) -> str:
    return "split" if axis in tensor.split else "partial" if axis in tensor.partial else "whole"


def _node(place: Cause | Tensor | Move) -> str:
    return f"{place.op} {place.node!r}" if place.node else "its nodes"
