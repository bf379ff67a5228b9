"""Small graphs that take tensors from one spec to another, with one AllReduce for many."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphshard.format import ops
from graphshard.format.manifest import spec_to_json
from graphshard.format.stages import Stages
from graphshard.graph.builder import Builder
from graphshard.graph.facts import element_bytes, set_shape, shape_of
from graphshard.graph.program import Program
from graphshard.graph.publish import IR_VERSION, publish
from graphshard.passes.context import Context
from graphshard.passes.partition.place import Place
from graphshard.plan.syntax import Plan
from graphshard.rules.forms.steps import localize_step
from graphshard.sharding import ShardingSpec, reshard_steps
from graphshard.sharding.size import static
from graphshard.sharding.spec import own_coordinates
from graphshard.training.worker.learner import Bucket
from graphshard.training.worker.shipped import Shipped

BUCKET_BYTES = 25 * 2**20
_OPSETS = {"": 18, ops.DOMAIN: ops.DOMAIN_VERSION}


class Forms(NamedTuple):
    """The specs of a trained weight, and the pipeline stages that hold it and make its gradient."""

    weight: ir.Value
    stored: ShardingSpec
    gradient: ShardingSpec
    update: ShardingSpec
    holders: Stages = ()
    makers: Stages = ()


def make_buckets(weights: Sequence[Forms]) -> Iterator[Bucket]:
    alike = defaultdict(list)
    for forms in weights:
        alike[forms.holders, forms.makers].append(forms)
    for group in (group for some in alike.values() for group in _fill(some)):
        yield Bucket(
            {forms.weight.name or "": spec_to_json(forms.update) for forms in group},
            _transfer([(f.weight, f.gradient, f.update) for f in group]),
            _transfer([(f.weight, f.stored, f.update) for f in group]),
            _transfer([(f.weight, f.update, f.stored) for f in group]),
        )


def _fill(weights: Sequence[Forms]) -> Iterator[list[Forms]]:
    """The largest come first, while the free memory is still in large blocks."""
    group: list[Forms] = []
    filled = 0.0
    for forms in sorted(weights, key=_gradient_bytes, reverse=True):
        if group and filled + _gradient_bytes(forms) > BUCKET_BYTES:
            yield group
            group, filled = [], 0
        group.append(forms)
        filled += _gradient_bytes(forms)
    yield group


def _gradient_bytes(forms: Forms) -> float:
    return math.prod(static(forms.gradient.local_shape(0))) * element_bytes(forms.weight)


def _transfer(moves: Sequence[tuple[ir.Value, ShardingSpec, ShardingSpec]]) -> Shipped | None:
    if not (moves := [move for move in moves if move[1] != move[2]]):
        return None
    mesh = moves[0][1].mesh
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(_OPSETS), name="transfer")
    program = Program(ir.Model(graph, ir_version=IR_VERSION))
    b, held, values, routes = Builder(program, graph), {}, {}, {}
    for weight, source, target in moves:
        key = weight.name or ""
        values[key] = ir.val(name := program.name("shard"), weight.dtype)
        set_shape(values[key], source.local_shape(own_coordinates(mesh)))
        held[name], routes[key] = key, deque(reshard_steps(source, target))
    graph.inputs.extend(values.values())
    while any(routes.values()):
        together = defaultdict(list)
        for key, route in routes.items():
            while route and route[0].op != "AllReduce":
                values[key] = localize_step(b, values[key], route.popleft(), key)
            if route:
                together[route.popleft().axes, values[key].dtype].append(key)
        for (axes, _), keys in together.items():
            values.update(zip(keys, _all_reduce(b, [values[k] for k in keys], axes), strict=True))
    graph.outputs.extend(values.values())
    Place(Context(program, Plan(mesh))).run()
    return Shipped.of(publish(program, []), held)


def _all_reduce(b: Builder, values: Sequence[ir.Value], axes: Sequence[str]) -> Sequence[ir.Value]:
    like = [(value.dtype, shape_of(value)) for value in values]
    attributes = {"axes": list(axes), "reduction": "sum"}
    results = b.node("AllReduce", values, attributes, domain=ops.DOMAIN, like=like)
    b.nodes[-1].metadata_props[ops.CARRIES] = "a bucket of gradients"
    return results
