"""A Session's part on each rank: its executor, and the values that it keeps for handles."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from graphshard.errors import InputError
from graphshard.format.manifest import Boundary
from graphshard.format.sharded import ShardedModel
from graphshard.format.specialize import specialize
from graphshard.runtime.collectives import all_gather
from graphshard.runtime.executor import Executor
from graphshard.runtime.messages import Part
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Value, capi, is_numeric, read_only, shape_of, to_host
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import evaluate, substitute, symbols

Symbols = tuple[tuple[str, int], ...]
_LARGE_OUTPUT = 1 << 18  # elements


class Held(NamedTuple):
    """A value as a rank holds it: a shard with its spec, or whole."""

    value: Value
    spec: ShardingSpec | None = None


class Inference:
    def __init__(self, rank: Rank, path: str, identity: str) -> None:
        model = ShardedModel.load(path)
        if (found := identify(model)) != identity:
            raise InputError(f"{path} is {found} here, but {identity} for the caller: copy it")
        manifest = model.manifest
        known = set(manifest.symbols)
        self._rank = rank
        self._inputs = {b.name: b for b in manifest.inputs if _has_shard(b, known)}
        self._outputs = {b.name: b for b in manifest.outputs if b.shape and _has_shard(b, known)}
        graph = specialize(model.proto.graph, manifest.mesh, rank.number)
        self._types = {info.name: info.type for info in graph.input}
        self._kept: dict[int, Held] = {}
        self.executor = Executor(
            rank,
            model.proto,
            graph,
            model.shards(rank.number),
            model.path.parent,
            list(self._inputs.values()),
            list(self._outputs.values()),
        )

    def run(
        self,
        given: Mapping[str, Any],
        handles: Mapping[str, int],
        sizes: Mapping[str, int],
        names: Sequence[str],
        keep: Mapping[str, int],
        dropped: Iterable[int],
    ) -> list[Any]:
        """The outputs called `names`. For each one to `keep` under a number, only its shape.

        `sizes` has the values of the manifest's symbols.
        """
        self.drop(dropped)
        engine, bound = self._rank.engine, tuple(sizes.items())
        sharded = {
            name: boundary
            for name in names
            if (boundary := self._outputs.get(name))
            and (name in keep or self._goes_in_parts(boundary, sizes))
        }
        wanted = [name for name in names if name not in sharded]
        wanted += [name for b in sharded.values() for name in (b.shard, b.shape) if name]

        feeds = {n: read_only(engine.from_python(v, self._types[n])) for n, v in given.items()}
        kept = {name: self._kept[number] for name, number in handles.items()}
        feeds |= self._feed_kept(kept, bound, wanted)
        shapes = {name: _whole_shape(spec) for name, (_, spec) in kept.items() if spec}
        values = dict(zip(wanted, self.executor.run(feeds, wanted, shapes), strict=True))

        def output(name: str) -> Held:
            if not (boundary := sharded.get(name)):
                return Held(values[name])
            shape = tuple(to_host(values[str(boundary.shape)]).tolist())
            return Held(values[str(boundary.shard)], _concrete(boundary.spec, bound, shape))

        return [
            self._keep(keep[name], output(name)) if name in keep else self._give(name, output(name))
            for name in names
        ]

    def fetch(self, number: int) -> Any:
        return _own(self._rank.engine.to_python(self._whole(self._kept[number])))

    def drop(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._kept.pop(number, None)

    def _goes_in_parts(self, output: Boundary, sizes: Mapping[str, int]) -> bool:
        """Whether the caller is to collect the shards, which saves the ranks their gather."""
        if not (self._rank.started and output.spec):
            return False
        return math.prod(evaluate(size, sizes, 1) for size in output.spec.shape) >= _LARGE_OUTPUT

    def _give(self, name: str, held: Held) -> Any:
        value, spec = held
        if spec is None:
            return _own(self._rank.engine.to_python(value))
        coordinates = spec.mesh.coordinates(self._rank.number)
        if any(at for axis, at in coordinates.items() if axis not in spec.axes):
            return None  # a replica sends it
        return Part(name, _whole_shape(spec), *spec.window(self._rank.number), to_host(value))

    def _keep(self, number: int, held: Held) -> tuple[int, ...] | None:
        """Returns the whole shape, if the value is a tensor."""
        value, spec = held
        self._kept[number] = Held(read_only(_own(value)), spec)
        if spec:
            return _whole_shape(spec)
        is_tensor = is_numeric(value) or (isinstance(value, capi.OrtValue) and value.is_tensor())
        return shape_of(value) if is_tensor else None

    def _feed_kept(
        self, kept: Mapping[str, Held], bound: Symbols, wanted: Sequence[str]
    ) -> dict[str, Value]:
        """Each value as its input's shard if it is just that, and whole if that is needed."""
        feeds, placed = {}, set()
        for name, (value, spec) in kept.items():
            boundary = self._inputs.get(name)
            if spec and boundary and spec == _concrete(boundary.spec, bound, spec.shape):
                feeds[str(boundary.shard)] = value
                placed.add(name)
        needs = self.executor.needs(feeds, wanted)
        whole = (name for name in kept if name in needs or name not in placed)
        return feeds | {name: self._whole(kept[name]) for name in whole}

    def _whole(self, kept: Held) -> Value:
        value, spec = kept
        if spec is None:
            return value
        axes = [axis for axis in spec.mesh if axis in spec.axes]
        members = spec.mesh.group(self._rank.number, axes)
        counts = [math.prod(map(int, map(str, spec.local_shape(member)))) for member in members]
        (flat,) = all_gather(self._rank.group(axes), to_host(value).ravel(), counts, dim=0)
        whole = np.empty(_whole_shape(spec), flat.dtype)
        for member, shard in zip(members, np.split(flat, np.cumsum(counts)[:-1]), strict=True):
            if shard.size:
                view, box = spec.window(member)
                place = whole.reshape(view)[box]
                place[...] = shard.reshape(place.shape)
        return whole


def identify(model: ShardedModel) -> str:
    """Tells sharded models apart: the digest covers the graph, the mesh and the weights."""
    return f"the model {model.manifest.digest}"


def _has_shard(boundary: Boundary, known: set[str]) -> bool:
    """Whether the value has a shard whose layout follows from the shapes of the inputs."""
    spec = boundary.spec
    if not (spec and boundary.shard and spec.splits) or spec.partial:
        return False
    return all(symbols(split.outer) | symbols(split.units) <= known for split in spec.splits)


@lru_cache(1024)
def _concrete(spec: ShardingSpec, bound: Symbols, shape: tuple[int, ...]) -> ShardingSpec:
    sizes = dict(bound)
    splits = frozenset(
        s._replace(outer=substitute(s.outer, sizes), units=substitute(s.units, sizes))
        for s in spec.splits
    )
    return replace(spec, shape=shape, splits=splits)


def _whole_shape(spec: ShardingSpec) -> tuple[int, ...]:
    return tuple(int(str(size)) for size in spec.shape)


def _own(item: Any) -> Any:
    """A copy, if `item` is one of the inputs, constants or kept values."""
    return item.copy() if isinstance(item, np.ndarray) and not item.flags.writeable else item
