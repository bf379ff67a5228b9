"""The peak resident size of a rank. docs/planner.md has the measurements behind the constants."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.planner.costs import Costs
from graphshard.planner.kernels import constant_bytes, scratch_bytes, widening
from graphshard.planner.program import Priceable
from graphshard.planner.ranks import ByRank, same
from graphshard.planner.stage import Stage

PROCESS_BYTES = 112_000_000  # Python, numpy, MPI and onnxruntime, with their code
_NODE_BYTES = 12_000  # a node of the program, in Python's copies and in onnxruntime's
# The gaps between the arena's blocks, and the regions that it outgrows, against its live values.
_GAPS_PERCENT, _TRAINING_GAPS_PERCENT = 60, 50
_RECOMPUTING_GAPS_PERCENT = 100  # most of the peak is then short-lived values, of many sizes
_HEAP_WASTE_RATIO = 25  # of the weights, padding and the heap's gaps take up to one part in these
_ARENA_INDEX_RATIO = 16  # the index is a 32nd of each region, which may be half unused


class Memory(NamedTuple):
    weights: ByRank  # in training, with the optimizer's state
    activations: ByRank  # in training, with the gradients
    overhead: ByRank  # all else that is resident at the peak


class Share(NamedTuple):
    """How much of a program a stage has, where a sketch has not cut it."""

    weights: ByRank
    work: ByRank


_ALL = Share(same(1), same(1))


def rank_memory(
    program: Priceable,
    stage: Stage,
    costs: Costs,
    parts: ByRank,
    under_way: ByRank,
    share: Share = _ALL,
) -> Memory:
    """`costs` are for one of `parts` micro-batches. Training has `under_way` of them at once."""
    count = _training if program.step else _inference
    weights, activations, resident = count(program, stage, costs, parts, under_way, share)
    nodes = sum(1 for _ in ops.walk(program.graph.node))
    resident = resident + PROCESS_BYTES + _NODE_BYTES * nodes
    return Memory(weights, activations, np.maximum(resident - weights - activations, 0))


def _inference(
    program: Priceable, stage: Stage, costs: Costs, parts: ByRank, _: ByRank, share: Share
) -> tuple[ByRank, ByRank, ByRank]:
    graph, weights = stage.graph, costs.weight_bytes(stage)
    held, loading = (weights, weights) if program.accelerated else constant_bytes(costs, stage)
    held, loading = (each + each // _HEAP_WASTE_RATIO for each in (held, loading))
    # A rank is sent whole inputs, but keeps a cache in shards.
    sent = [end.name for end in program.manifest.inputs if end.name not in program.caches]
    shards = [info.name for info in graph.input if info.name not in sent]
    fed = parts * costs.total(sent) + costs.total(shards)
    # A pipeline joins its micro-batches' whole outputs, and holds what it sends until the end.
    messages = (node.input[0] for node in graph.node if ops.is_op(node, ops.SEND))
    outputs = {info.name for info in graph.output}.union(stage.sharded_outputs)
    wholes = [end.name for end in program.manifest.outputs if end.name in outputs]
    streamed = np.where(parts > 1, parts * (2 * costs.total(wholes) + costs.total(messages)), 0)
    # The largest output comes last, and may need a region of its own. It leaves no gap.
    given = (info.name for info in graph.output)
    largest = max(given, key=lambda name: costs.value_bytes(name)[0], default="")
    weigh = _weigher(program, stage, costs)
    values, with_scratch = _peaks(stage, costs, lambda n: same(0) if n == largest else weigh(n))
    arena = weigh(largest) + with_scratch + values * _GAPS_PERCENT // 100
    arena = arena + arena // _ARENA_INDEX_RATIO
    running = held * share.weights + fed + streamed + arena
    resident = np.maximum(running, loading * share.weights)
    return weights * share.weights, costs.peak_bytes(graph), resident


def _training(
    program: Priceable, stage: Stage, costs: Costs, parts: ByRank, under_way: ByRank, share: Share
) -> tuple[ByRank, ByRank, ByRank]:
    closing = program.closing(costs, stage.number)
    weights = (costs.weight_bytes(stage) + closing.state) * share.weights
    gradients = closing.gradients * share.weights

    def in_a_step(peak: ByRank) -> ByRank:
        peak = peak * np.maximum(share.weights, share.work)
        saved = np.maximum(peak - gradients, 0)
        others = (np.minimum(under_way, parts) - 1) * saved
        total: ByRank = peak + others + np.where(parts > 1, gradients, 0)
        return total

    values, with_scratch = map(in_a_step, _peaks(stage, costs, _weigher(program, stage, costs)))
    recomputes = any(ops.SEGMENT in ops.metadata(node) for node in stage.graph.node)
    gaps = _RECOMPUTING_GAPS_PERCENT if recomputes else _TRAINING_GAPS_PERCENT
    # A bucket is copied into one message, and out of its sum.
    arena = with_scratch + values * gaps // 100 + 2 * closing.bucket
    fed = parts * costs.total(info.name for info in stage.graph.input)
    return weights, in_a_step(costs.peak_bytes(stage.graph)), weights + fed + arena


def _peaks(stage: Stage, costs: Costs, weigh: Callable[[str], ByRank]) -> tuple[ByRank, ByRank]:
    """Without the kernels' scratch, and with it."""
    scratch = partial(scratch_bytes, costs)
    return costs.peak_bytes(stage.graph, weigh), costs.peak_bytes(stage.graph, weigh, scratch)


def _weigher(program: Priceable, stage: Stage, costs: Costs) -> Callable[[str], ByRank]:
    """What a value takes of the arena, in the type that it is computed in."""
    inputs, outputs = (_names(side) for side in (stage.graph.input, stage.graph.output))

    def weigh(name: str) -> ByRank:
        times = 1 if program.accelerated else widening(costs.tensor(name)[0])
        if name in inputs:
            times = 0
        elif times > 1 and name in outputs:
            times += 1  # it is cast back
        length: ByRank = costs.value_bytes(name) * times
        return length

    return cache(weigh)


def _names(infos: Iterable[onnx.ValueInfoProto]) -> set[str]:
    return {info.name for info in infos}
