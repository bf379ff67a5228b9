"""A Session's part on each rank: its executor, and the values that it keeps for handles."""

import math
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from graphshard.errors import InputError
from graphshard.format.manifest import Boundary
from graphshard.format.sharded import ShardedModel
from graphshard.format.specialize import specialize
from graphshard.format.stages import AXIS, data_readers, makers, stage_count
from graphshard.runtime.comm.channel import broadcast, pack, unpack
from graphshard.runtime.comm.shards import gather_whole, split_axes
from graphshard.runtime.execute.cache import Caches
from graphshard.runtime.execute.executor import Executor
from graphshard.runtime.execute.streaming import Stream
from graphshard.runtime.rank import Rank
from graphshard.runtime.rpc.messages import Part
from graphshard.runtime.timeline import Label
from graphshard.runtime.values import Value, capi, is_numeric, read_only, shape_of, to_host
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import evaluate, static, substitute, symbols

Symbols = tuple[tuple[str, int], ...]
_LARGE_OUTPUT = 1 << 18  # elements


class Held(NamedTuple):
    """A value as a rank holds it: a shard with its spec, or whole."""

    value: Value
    spec: ShardingSpec | None = None
    stage: int | None = None  # the only pipeline stage that has it
    shape: tuple[int, ...] | None = None  # of the whole, once it is kept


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
        entropy = rank.share(secrets.randbits(63))[0]
        graph = specialize(model.proto.graph, manifest.mesh, rank.number, entropy)
        self._types = {info.name: info.type for info in graph.input}
        self._kept: dict[int, Held] = {}
        self._stream = Stream(manifest)
        self._readers = data_readers(model.proto.graph)
        # A pipeline's outputs stay on the stage that makes them, until they are asked for.
        stages, pipelined = makers(model.proto.graph), stage_count(manifest.mesh) > 1
        self._homes = {b.name: stages.get(b.name, [0])[0] for b in manifest.outputs if pipelined}
        self._caches = Caches(rank, model.proto, graph, manifest, list(self._inputs.values()))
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
        self._connect()
        engine, bound = self._rank.engine, tuple(sizes.items())
        streams = not (keep or handles) and self._stream.count(sizes) > 1
        own = [name for name in names if self._has(self._homes.get(name))]
        sharded = {
            name: boundary
            for name in own
            if (boundary := self._outputs.get(name))
            and (name in keep or (not streams and self._goes_in_parts(boundary, sizes)))
        }
        wanted = [name for name in own if name not in sharded]
        wanted += [name for b in sharded.values() for name in (b.shard, b.shape) if name]

        feeds = {n: read_only(engine.from_python(v, self._types[n])) for n, v in given.items()}
        kept = {name: self._kept[number] for name, number in handles.items()}
        feeds |= self._feed_kept(kept, bound, wanted)
        shapes = {name: held.shape for name, held in kept.items() if held.shape is not None}
        staying = {sharded[name].shard or name if name in sharded else name for name in keep}
        grown = self._caches.prepare(feeds, shapes, sizes, staying)
        if streams:
            results = self._stream.run(self.executor, feeds, wanted, sizes)
        else:
            results = self.executor.run(feeds, wanted, shapes)
        self.executor.flush()
        values = dict(zip(wanted, results, strict=True)) | grown

        def output(name: str) -> Held:
            if not (boundary := sharded.get(name)):
                return Held(values.get(name), None, self._homes.get(name))
            shape = tuple(to_host(values[str(boundary.shape)]).tolist())
            spec = _concrete(boundary.spec, bound, shape)
            return Held(values[str(boundary.shard)], spec, self._homes.get(name))

        return [
            self._keep(keep[name], output(name)) if name in keep else self._give(name, output(name))
            for name in names
        ]

    def run_recorded(self, *request: Any) -> list[Any]:
        """As `run`, and leaves its steps on the rank's timeline."""
        timeline, began = self._rank.timeline, time.time_ns()
        timeline.spans, timeline.recording = [], True
        try:
            results = self.run(*request)
        finally:
            timeline.recording = False
        timeline.add(Label("run", "run", {}), began)
        return results

    def timelines(self) -> list[Any]:
        return self._rank.share(self._rank.timeline.spans)

    def fetch(self, number: int) -> Any:
        self._connect()
        held = self._kept[number]
        return self._from(held.stage, _own(self._rank.engine.to_python(self._whole(held))))

    def take(self, number: int, index: int, dim: int) -> Any:
        self._connect()
        held, spec, part = self._kept[number], self._kept[number].spec, None
        if spec and all(split.dim != dim for split in spec.splits):
            thin = replace(spec, shape=(*spec.shape[:dim], 1, *spec.shape[dim + 1 :]))
            held, index = Held(to_host(held.value).take([index], dim), thin, held.stage), 0
        if self._has(held.stage):
            whole = self._rank.engine.to_python(self._whole(held))
            part = whole.take([index], dim).squeeze(dim)
        return self._from(held.stage, part)

    def drop(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._kept.pop(number, None)

    def _connect(self) -> None:
        """Make the groups that a stage alone may come to need, while all ranks are together."""
        for boundary in self._outputs.values() if self._homes else ():
            self._rank.group(split_axes(boundary.spec))
        if self._homes:
            self._rank.group([AXIS])
        self.executor.connect()

    def _goes_in_parts(self, output: Boundary, sizes: Mapping[str, int]) -> bool:
        """Whether the caller is to collect the shards, which saves the ranks their gather."""
        if not (self._rank.started and output.spec):
            return False
        return math.prod(evaluate(size, sizes, 1) for size in output.spec.shape) >= _LARGE_OUTPUT

    def _give(self, name: str, held: Held) -> Any:
        rank, value, spec = self._rank, held.value, held.spec
        if spec is None and held.stage and rank.started and _is_large(value):
            spec = ShardingSpec(rank.mesh, shape_of(value))
        array = to_host(value) if spec else _own(rank.engine.to_python(value))
        news = [static(spec.shape), array.dtype.name] if spec else [None, array]
        shape, content = self._from(held.stage, news)
        if shape is None:
            return content
        if spec is None:  # the caller takes rank 0's answer, so it must stand for the array
            return Part(name, shape, (math.prod(shape),), (slice(0, 0),), np.empty(0, content))
        coordinates = spec.mesh.coordinates(rank.number)
        if any(at for axis, at in coordinates.items() if axis not in (*spec.axes, AXIS)):
            return None  # a replica sends it
        return Part(name, shape, *spec.window(rank.number), array)

    def _has(self, stage: int | None) -> bool:
        return stage in (None, self._rank.stage)

    def _from(self, stage: int | None, message: Any) -> Any:
        """The message of the stage that has a value."""
        return message if stage is None else broadcast(self._rank, stage, message)

    def _keep(self, number: int, held: Held) -> tuple[int, ...] | None:
        """Returns the whole shape, if the value is a tensor."""
        value, spec = held.value, held.spec
        is_tensor = is_numeric(value) or (isinstance(value, capi.OrtValue) and value.is_tensor())
        shape = static(spec.shape) if spec else shape_of(value) if is_tensor else None
        shape = self._from(held.stage, shape)
        shape = None if shape is None else tuple(shape)
        self._kept[number] = Held(read_only(_own(value)), spec, held.stage, shape)
        return shape

    def _feed_kept(
        self, kept: Mapping[str, Held], bound: Symbols, wanted: Sequence[str]
    ) -> dict[str, Value]:
        """Each value as its input's shard if it is just that, and whole if that is needed."""
        feeds, placed = {}, set()
        for name, (value, spec, *_) in kept.items():
            boundary = self._inputs.get(name)
            if spec and boundary and spec == _concrete(boundary.spec, bound, spec.shape):
                feeds[str(boundary.shard)] = value
                placed.add(name)
        needs = self.executor.needs(feeds, wanted)
        for name, held in kept.items():
            if held.stage is not None and not self._readers[name] <= {held.stage}:
                message = self._from(held.stage, pack(self._rank, self._whole(held)))
                feeds[name] = read_only(unpack(self._rank, message, self._types[name]))
            elif self._has(held.stage) and (name in needs or name not in placed):
                feeds[name] = self._whole(held)
        return feeds

    def _whole(self, kept: Held) -> Value:
        value, spec, *_ = kept
        return value if spec is None else gather_whole(self._rank, spec, to_host(value))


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


def _is_large(value: Value) -> bool:
    return is_numeric(value) and math.prod(shape_of(value)) >= _LARGE_OUTPUT


def _own(item: Any) -> Any:
    """A copy, if `item` is one of the inputs, constants or kept values."""
    return item.copy() if isinstance(item, np.ndarray) and not item.flags.writeable else item
