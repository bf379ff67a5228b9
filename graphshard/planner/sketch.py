"""The price of all meshes of a family, from one run of the passes.

The passes run on a mesh whose sizes divide nothing, so every split still tells the units that it
cuts. Then the mesh's sizes become symbols, and `Costs` counts with a column for each real mesh:

    q: [batch:dp, (8:tp)(1024)]          →     q: [ceil(batch / dp), ceil(8 / tp) * 1024]

A sketch leaves out the collectives inside local forms, and only guesses at a pipeline's cuts.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import cast

import numpy as np
import onnx_ir as ir

from graphshard.format import ops
from graphshard.format.stages import AXIS as STAGES
from graphshard.garbage import paused_collection
from graphshard.graph.facts import set_shape
from graphshard.passes.manager import PassManager
from graphshard.passes.partition.localize import Localize
from graphshard.passes.propagate.assign_stages import AssignStages
from graphshard.passes.results import BoundRules, Flops, Layouts, Original, TypicalSizes
from graphshard.passes.training.recompute import Recompute
from graphshard.passes.training.results import BackwardPass, TrainingSetup
from graphshard.plan.syntax import Plan
from graphshard.planner.balance import Balance
from graphshard.planner.candidate import Candidate, Spent, pipelined
from graphshard.planner.costs import Costs
from graphshard.planner.goal import Goal
from graphshard.planner.kernels import HEAD_COUNTS
from graphshard.planner.memory import Share, rank_memory
from graphshard.planner.meshes import Axes, Sizes, Space
from graphshard.planner.program import Priceable, batch_symbol
from graphshard.planner.ranks import ByRank
from graphshard.planner.subject import Subject
from graphshard.planner.work import Work, at
from graphshard.sharding import Mesh, ShardingSpec
from graphshard.sharding.size import Shape, Size, substitute, symbol
from graphshard.sharding.spec import COORDINATE_PREFIX
from graphshard.strategies.micro_batches import free_batch

_PRIMES = 11, 13, 17, 19, 23, 29, 31, 37, 41, 43


class _Probe(Mesh):
    """Only its first rank is ever looked at, so no limit applies to its size."""

    @property
    def size(self) -> int:
        return 1

    def __str__(self) -> str:  # meshes compare by it, and no real one may equal this
        return f"{super().__str__()} (a trial)"


class _Symbolic(_Probe):
    def __getitem__(self, axis: str) -> int:
        return 1 if axis == STAGES else cast(int, symbol(_length_of(axis)))

    def __str__(self) -> str:
        return f"{','.join(self)} of symbolic sizes"


def _length_of(axis: str) -> str:
    return f"length_of_{COORDINATE_PREFIX}{axis}"


class Sketch:
    @paused_collection()
    def __init__(self, subject: Subject, plan: Plan, family: Axes, accelerated: bool) -> None:
        self.family = family
        prime = _dividing_least(subject.model.graph)
        probe = _Probe({axis: 1 if axis == STAGES else prime for axis in family})
        manager = subject.start(replace(plan, mesh=probe, stages=()))
        manager.run(until=AssignStages)
        structure = manager[BoundRules].structure(manager.graph)
        batch = batch_symbol(structure)
        streams = None if subject.step else free_batch(structure)
        self._balance = Balance(structure, probe, manager[Original], manager[TypicalSizes])
        manager.run(until=Localize)
        self.nodes = len(manager[BoundRules].op_shardings)
        mesh = _Symbolic(probe)
        manager.give(_localize(manager[Layouts], mesh))
        _recompute(manager, family)
        self._program = program = Priceable.of(manager, batch, subject.step, accelerated)
        manifest = program.manifest
        manifest.mesh, manifest.batch = mesh, streams
        manifest.weights = [replace(w, spec=program.on_mesh(w.spec)) for w in manifest.weights]
        manifest.outputs = [
            # No node gives a shard's whole shape yet, and none is needed.
            replace(end, spec=end.spec and program.on_mesh(end.spec), shape=end.shard)
            for end in manifest.outputs
        ]
        self.weight_bytes = manifest.weight_bytes

    def candidates(self, space: Space, goal: Goal) -> list[Candidate]:
        ways = space.sizes(self.family, goal.ranks)
        ways = [w for w in ways if STAGES in space.fixed or w.get(STAGES, 1) <= self._balance.most]
        return list(self._price(ways, space, goal)) if ways else []

    def _price(self, ways: Sequence[Sizes], space: Space, goal: Goal) -> Iterator[Candidate]:
        program, cluster = self._program, goal.cluster
        batchings = [program.batching(Mesh(way), goal.objective) for way in ways]
        lengths = {_length_of(axis): [way[axis] for way in ways] for axis in self.family}
        part = program.costs([each.part_rows for each in batchings], lengths)
        (stage,) = program.stages
        resident = list(map(program.resident, batchings))
        counts = [way.get(STAGES, 1) for way in ways]
        work_shares, weight_shares = zip(*map(self._balance.shares, counts), strict=True)
        memory = rank_memory(
            program,
            stage,
            part if resident == batchings else program.costs([b.rows for b in resident], lengths),
            np.array([each.parts for each in resident], object),
            np.array(counts, object),
            Share(np.array(weight_shares, object), np.array(work_shares, object)),
        )
        work, closing = Work.of(stage.graph, part), program.closing(part)
        crossing = self._crossing(part)
        stays_full = program.stays_full(goal.objective)

        for column, (way, batching) in enumerate(zip(ways, batchings, strict=True)):
            stages = way.get(STAGES, 1)
            busy, full = self._balance.shares(stages)
            computing, updating = (each.computing(cluster, column) for each in (work, closing.work))
            weights, activations, overhead = (round(at(each, column)) for each in memory)
            options = []
            for mesh in space.orders(way, cluster.ranks_per_host):
                talking = work.communicating(cluster, mesh, column)
                send = cluster.seconds(ops.SEND, mesh, [STAGES], at(crossing, column))
                times = pipelined(
                    Spent(busy * computing, busy * talking + send),
                    computing + talking + (stages - 1) * send,
                    batching.parts,
                    Spent(
                        full * updating, full * closing.work.communicating(cluster, mesh, column)
                    ),
                    stays_full=stays_full,
                )
                options.append((mesh, times))
            mesh, times = min(options, key=lambda option: sum(option[1]))
            yield Candidate(Mesh(mesh), *times, weights, activations, overhead, batching.rows)

    def _crossing(self, costs: Costs) -> ByRank:
        """What passes between stages: most likely the kind of tensor that most products take."""
        products = (node for node in self._program.graph.node if ops.FLOPS in ops.metadata(node))
        kinds = Counter(costs.tensor(node.input[0]) for node in products)
        return costs.tensor_bytes(*max(kinds, key=kinds.__getitem__, default=costs.tensor("")))


def _recompute(manager: PassManager, family: Axes) -> None:
    """All meshes of the family get the blocks of its smallest."""
    if (setup := manager.get(TrainingSetup)) and setup.recompute:
        step = Recompute(manager.context, setup, manager[BackwardPass], manager[Layouts])
        step.rewrite(dict.fromkeys(map(_length_of, family), 2))


def _dividing_least(graph: ir.Graph) -> int:
    shapes = (value.shape or () for value in (*graph.inputs, *graph.initializers.values()))
    lengths = {length for shape in shapes for length in shape if isinstance(length, int)}
    return min(_PRIMES, key=lambda prime: sum(length % prime == 0 for length in lengths))


def _count_heads(node: ir.Node, width: Size, own_width: Size) -> None:
    """Tell a fused attention how many heads it has, from the widths of its result."""
    for name in node.attributes.keys() & HEAD_COUNTS:
        heads = own_width * node.attributes[name].as_int() // width
        node.metadata_props[ops.RANK_ATTRIBUTES] = json.dumps({name: str(heads)})


def _localize(layouts: Layouts, mesh: Mesh) -> Flops:
    """Give values the shapes, and products the flops, of the first rank of `mesh`."""
    first = dict.fromkeys(mesh, 0)

    @cache
    def local_shape(spec: ShardingSpec) -> Shape:
        return replace(spec, mesh=mesh).local_shape(first)

    for value, spec in layouts.specs.items():
        if spec.splits:
            set_shape(value, local_shape(spec))
            if (node := value.producer()) and value is node.outputs[0] and len(spec.shape) == 3:
                _count_heads(node, spec.shape[-1], local_shape(spec)[-1])
    counts: Counter[Size] = Counter()
    for sharding, layout in layouts.ops.items():
        if sharding.rule.flops:
            flops = sharding.flops(replace(layout, mesh=mesh), first)
            sharding.node.metadata_props[ops.FLOPS] = str(flops)
            counts[flops] += 1
    unsplit = dict.fromkeys(map(_length_of, mesh), 1)
    return Flops(sum(count * substitute(flops, unsplit) for flops, count in counts.items()))
