"""A Session's part on each rank: its executor, and the values that it keeps for handles."""

import math
import pkgutil
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphshard.errors import InputError
from graphshard.format.sharded import ShardedModel
from graphshard.format.stages import AXIS, data_readers, makers, stage_count
from graphshard.lowering.program import lower
from graphshard.runtime.execute.cache import Caches
from graphshard.runtime.execute.channel import broadcast, pack, unpack
from graphshard.runtime.execute.communication import naming_stalls
from graphshard.runtime.execute.executor import Executor
from graphshard.runtime.execute.shards import concrete, gather_whole, own_shard, split_axes
from graphshard.runtime.execute.streaming import Stream
from graphshard.runtime.rank import Rank
from graphshard.runtime.timeline import Label, Span
from graphshard.runtime.values import Value, is_numeric, is_tensor, read_only, shape_of, to_host
from graphshard.runtime.wire.messages import ArrayPart
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import static

Sizes = Mapping[str, int]  # of the manifest's symbols


class Held(NamedTuple):
    """A value as a rank holds it: a shard with its spec, or whole."""

    value: Value
    spec: ShardingSpec | None = None
    stage: int | None = None  # the only pipeline stage that has it
    shape: tuple[int, ...] | None = None  # of the whole, once it is kept


class RunRequest(NamedTuple):
    given: Mapping[str, Any]  # inputs
    handles: Mapping[str, int]  # inputs that are kept values, by their numbers
    sizes: Sizes
    names: Sequence[str]  # of the outputs
    keep: Mapping[str, int] = {}  # the number under which to keep an output
    dropped: Sequence[int] = ()  # kept values to free first


class Inference:
    def __init__(self, rank: Rank, path: Path, identity: str) -> None:
        model = ShardedModel.load(path)
        if (found := identify(model)) != identity:
            raise InputError(f"{path} is {found} here, but {identity} for the caller: copy it")
        model.shards(rank.number)  # checks their files
        manifest, graph = model.manifest, model.proto.graph
        self._rank = rank
        self._types = {info.name: info.type for info in graph.input}
        self._overridable = {w.name: w.spec for w in manifest.weights if w.overridable}
        self._kept: dict[int, Held] = {}
        self._extensions: dict[str, Any] = {}
        self._stream = Stream(manifest)
        self._readers = data_readers(graph)
        # A pipeline's outputs stay on the stage that makes them, until they are asked for.
        stages, pipelined = makers(graph), stage_count(manifest.mesh) > 1
        self._homes = {b.name: stages.get(b.name, [0])[0] for b in manifest.outputs if pipelined}
        entropy, accelerated = rank.share(secrets.randbits(63))[0], rank.engine.accelerated
        program = lower(
            model.proto, manifest, rank.number, entropy=entropy, accelerated=accelerated
        )
        self._inputs, self._outputs = program.inputs, program.outputs
        # A stage alone may come to need these groups, which all ranks must make together.
        for boundary in self._outputs.values():
            rank.group(split_axes(boundary.spec))
        if pipelined:
            rank.group([AXIS])
        self.executor = Executor(rank, program, model.path.parent)
        self._caches = Caches(rank, self.executor)

    def run(self, request: RunRequest) -> list[Any]:
        """The outputs that are named. For each one to keep, only its shape."""
        given, handles, sizes, names, keep, dropped = request
        self.drop(dropped)
        kept = {name: self._kept[number] for name, number in handles.items()}
        own = [name for name in names if self._has(self._homes.get(name))]
        if keep or kept or self._stream.count(sizes) == 1:
            found = self._run(given, kept, sizes, own, keep)
        else:
            wholes = self._stream.run(partial(self._run_whole, own), given, sizes)
            found = {name: Held(value, None, self._homes[name]) for name, value in wholes.items()}
        self.executor.flush()
        results = []
        for name in names:
            held = found.get(name) or Held(None, None, self._homes[name])
            results.append(self._keep(keep[name], held) if name in keep else self._give(name, held))
        return results

    def run_recorded(self, request: RunRequest) -> list[Any]:
        """As `run`, and leaves its steps on the rank's timeline."""
        timeline, began = self._rank.timeline, time.time_ns()
        timeline.spans, timeline.recording = [], True
        timeline.mark()
        try:
            results = self.run(request)
        finally:
            timeline.recording = False
        timeline.add(Label("run", "run", {}), began)
        return results

    def extend(self, name: str, message: Any) -> Any:
        """Give `message` to this rank's one object of the class `name`, which runs the program."""
        if name not in self._extensions:
            self._extensions[name] = pkgutil.resolve_name(name)(self._rank, self.executor)
        return self._extensions[name](message)

    def timelines(self) -> list[list[Span]]:
        return self._rank.share(self._rank.timeline.spans)

    def fetch(self, number: int) -> Any:
        held = self._kept[number]
        return self._from(held.stage, _own(self._rank.engine.to_python(self._whole(held))))

    def take(self, number: int, index: int, dim: int) -> Any:
        held, spec, part = self._kept[number], self._kept[number].spec, None
        if spec and all(split.dim != dim for split in spec.splits):
            thin = replace(spec, shape=(*spec.shape[:dim], 1, *spec.shape[dim + 1 :]))
            held, index = Held(to_host(held.value).take([index], dim), thin, held.stage), 0
        if self._has(held.stage):
            whole = self._rank.engine.to_python(self._whole(held))
            part = whole.take([index], dim).squeeze(dim)
        return self._from(held.stage, part)

    def shrink_arenas(self, kinds: Sequence[str]) -> None:
        self._rank.engine.shrink_arenas(kinds)

    def drop(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._kept.pop(number, None)

    def _run(
        self,
        given: Mapping[str, Any],
        kept: Mapping[str, Held],
        sizes: Sizes,
        names: Sequence[str],
        keep: Iterable[str] = (),
    ) -> dict[str, Held]:
        """The outputs called `names`, which this stage makes."""
        shapes = {name: item.shape for name, item in given.items() if isinstance(item, np.ndarray)}
        shapes |= {name: held.shape for name, held in kept.items() if held.shape is not None}
        feeds = dict(self.executor.sizes(shapes))
        for name, item in given.items():
            feeds |= self._feed(name, self._rank.engine.from_python(item, self._types[name]), sizes)
        for name, held in kept.items():
            feeds |= self._feed_kept(name, held, sizes)
        staying = {self._outputs[n].shard or n if n in self._outputs else n for n in keep}
        buffers, grown = self._caches.prepare(feeds, sizes, staying)
        values = self.executor.run(feeds, buffers) | grown

        def output(name: str) -> Held:
            end, stage = self._outputs.get(name), self._homes.get(name)
            if not (end and end.spec) or (name in self.executor.outputs and name not in keep):
                return Held(values[name], None, stage)
            shape = tuple(to_host(values[str(end.shape)]).tolist())
            return Held(values[str(end.shard)], concrete(end.spec, sizes, shape), stage)

        return {name: output(name) for name in names}

    def _run_whole(
        self, names: Sequence[str], given: Mapping[str, Any], sizes: Sizes
    ) -> dict[str, Value]:
        found = self._run(given, {}, sizes, names)
        return {name: self._whole(held, name) for name, held in found.items()}

    def _feed(self, name: str, whole: Value, sizes: Sizes) -> dict[str, Value]:
        """What the program takes of a whole input: that, its shard, both or neither."""
        taken, end = self.executor.inputs, self._inputs.get(name)
        if (spec := self._overridable.get(name)) and spec.splits:  # the graph takes its shard
            whole = own_shard(spec, {}, to_host(whole), self._rank.number)
        feeds = {name: read_only(whole)} if name in taken else {}
        if end and end.spec and end.shard in taken:
            shard = own_shard(end.spec, sizes, to_host(whole), self._rank.number)
            feeds[end.shard] = read_only(shard)
        return feeds

    def _feed_kept(self, name: str, held: Held, sizes: Sizes) -> dict[str, Value]:
        """A shard that is just the input's goes in as it is."""
        if held.stage is not None and not self._readers[name] <= {held.stage}:
            message = self._from(held.stage, pack(self._rank, self._whole(held)))
            return self._feed(name, unpack(self._rank, message, self._types[name]), sizes)
        if not self._has(held.stage):
            return {}
        end = self._inputs.get(name)
        fits = end and end.spec and held.spec is concrete(end.spec, sizes, held.shape or ())
        if end and fits and name not in self.executor.inputs:
            return {str(end.shard): held.value}
        return self._feed(name, self._whole(held), sizes)

    def _give(self, name: str, held: Held) -> Any:
        """A caller that has started the ranks collects the shards, which saves their gather."""
        rank, value, spec = self._rank, held.value, held.spec
        if spec is None and held.stage and is_numeric(value):
            spec = ShardingSpec(rank.mesh, shape_of(value))
        if spec and rank.started and spec.shape and 0 not in spec.shape:
            array = to_host(value)
            news: list[Any] = [static(spec.shape), array.dtype.name]
        else:
            news = [None, _own(rank.engine.to_python(self._whole(held, name)))]
        shape, content = self._from(held.stage, news)
        if shape is None:
            return content
        if spec is None:  # the caller takes rank 0's answer, so it must stand for the array
            return ArrayPart(name, shape, (math.prod(shape),), (slice(0, 0),), np.empty(0, content))
        coordinates = spec.mesh.coordinates(rank.number)
        if any(at for axis, at in coordinates.items() if axis not in (*spec.axes, AXIS)):
            return None  # a replica sends it
        return ArrayPart(name, shape, *spec.window(rank.number), array)

    def _has(self, stage: int | None) -> bool:
        return stage in (None, self._rank.stage)

    def _from(self, stage: int | None, message: Any) -> Any:
        """The message of the stage that has a value."""
        return message if stage is None else broadcast(self._rank, stage, message)

    def _keep(self, number: int, held: Held) -> tuple[int, ...] | None:
        """Returns the whole shape, if the value is a tensor."""
        value, spec = held.value, held.spec
        shape = static(spec.shape) if spec else shape_of(value) if is_tensor(value) else None
        shape = self._from(held.stage, shape)
        shape = None if shape is None else tuple(shape)
        self._kept[number] = Held(read_only(_own(value)), spec, held.stage, shape)
        self._rank.undo.append(partial(self.drop, [number]))
        return shape

    def _whole(self, held: Held, name: str = "a kept value") -> Value:
        if held.spec is None:
            return held.value
        timeline, label = (
            self._rank.timeline,
            Label.of_collective("AllGather", name, split_axes(held.spec)),
        )
        timeline.lap(None)
        with naming_stalls(label):
            whole = gather_whole(self._rank, held.spec, to_host(held.value))
        timeline.lap(label, [whole])
        return whole


def identify(model: ShardedModel) -> str:
    """Tells sharded models apart: the digest covers the graph, the mesh and the weights."""
    return f"the model {model.manifest.digest}"


def _own(item: Any) -> Any:
    """A copy, if `item` is one of the inputs, constants or kept values."""
    return item.copy() if isinstance(item, np.ndarray) and not item.flags.writeable else item
