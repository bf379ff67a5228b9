"""With `--recompute`, keep each block's input, and compute its inside again in the backward pass.

    h = Tanh (MatMul (x, w1))                  h       = Tanh (MatMul (x, w1))
    y = MatMul (h, w2)                         y       = MatMul (h, w2)
    ...                                  →     ...
    w2/grad = MatMul (hT, y/grad)              h/again = Tanh (MatMul (x, w1))          segment 1
                                               w2/grad = MatMul (h/againT, y/grad)      segment 1

The copies are of a rank's own nodes, collectives too, so nothing is split in another way. Each
block's backward pass is a segment: in one session, onnxruntime would merge the copies with their
originals, or run them early.
"""

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from graphshard.analysis.blocks import find_blocks
from graphshard.analysis.phasing import Phasing
from graphshard.analysis.trunk import nested, operands
from graphshard.format import ops
from graphshard.format.stages import stage_count
from graphshard.graph.copying import copy_node
from graphshard.graph.facts import element_bytes, is_arithmetic, shape_of, subgraphs
from graphshard.graph.modes import draws
from graphshard.graph.phases import PHASES, stage_in
from graphshard.graph.publish import is_large
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import Layouts
from graphshard.passes.training.ordering import directions, downstream
from graphshard.passes.training.results import BackwardPass, TrainingSetup
from graphshard.sharding.size import evaluate, product
from graphshard.sharding.spec import COORDINATE_PREFIX

# Blocks are chosen for inputs that are long in every dimension, since those run out of memory.
_LONG = 1024
# What takes less than one such part of a block's input is kept, as a norm's statistics are.
_SMALL_RATIO = 64


class Recompute(Pass):
    name = "recompute"
    requires = GraphState.SCHEDULED

    setup: TrainingSetup
    backward: BackwardPass
    layouts: Layouts

    def run(self) -> None:
        if self.setup.recompute and self.backward.trained:
            self.rewrite({COORDINATE_PREFIX + axis: 0 for axis in self.mesh})

    def rewrite(self, sizes: Mapping[str, int]) -> None:
        """`sizes` has the symbols that are no dimensions of the inputs."""
        self.program.sort()
        self._places = {node: at for at, node in enumerate(self.graph)}
        count = stage_count(self.mesh)
        phases = Phasing(self.graph, count).phases
        self._stages = {node: {stage_in(p, count) for p in own} for node, own in phases.items()}
        forward, backward = directions(self.graph)
        self._blocks = self._choose(forward, sizes)
        if not self._blocks:
            self.warn(
                "--recompute gains nothing: no part of this model saves several times as much "
                "for the backward pass as it hands on"
            )
            return
        self._placed, self._copies = dict.fromkeys(forward), dict[tuple[ir.Node, int], ir.Node]()
        self._segment, self._block = 0, -1
        for node in backward:
            self._supply(node)
        self.graph.remove(list(self.graph))
        self.graph.extend(self._placed)

    def _choose(self, forward: list[ir.Node], sizes: Mapping[str, int]) -> dict[ir.Value, int]:
        """The values that are not kept, each with the block whose backward pass may need it."""
        data = (v for v in self.graph.inputs if not v.is_initializer() and v.name not in sizes)
        fed = downstream(forward, data)
        trained = downstream(forward, self.backward.trained)
        weighted = downstream(forward, filter(is_large, self.graph.initializers.values()))
        activations = {
            value: round(
                evaluate(product(shape_of(value) or ()), sizes, _LONG) * element_bytes(value)
            )
            for value in fed & trained
        }
        saved = {value for node in self._places.keys() - set(forward) for value in operands(node)}
        blocks = find_blocks(forward, activations, saved)
        read_in: defaultdict[ir.Value, set[int]] = defaultdict(set)
        for node in forward:
            for value in operands(node):
                read_in[value].add(blocks[node])
        widths: defaultdict[int, int] = defaultdict(int)
        for node in forward:
            for value in node.outputs:
                if value in activations and read_in[value] - {blocks[node]}:
                    widths[blocks[node]] += activations[value]

        found, last = {}, max(blocks.values())
        for node in filter(_is_repeatable, forward):
            for value in node.outputs:
                if value in activations:
                    block, *others = read_in[value] | {blocks[node]}
                    is_kept = activations[value] * _SMALL_RATIO < widths[block]
                else:  # a mask or a form of a weight belongs to the block that reads it
                    block, *others = read_in[value] or {blocks[node]}
                    is_kept = value in fed and value in weighted  # frozen layers run once
                if not (is_kept or others or block == last):
                    found[value] = block
        return found if any(value in saved for value in found.keys() & activations) else {}

    def _supply(self, user: ir.Node) -> None:
        """Place a node, after what it needs and nothing has needed so far."""
        due, pending, blocks = set(), [(user, min(self._stages[user]))], []
        while pending:
            node, stage = each = pending.pop()
            if each in due:
                continue
            due.add(each)
            for value in operands(node):
                if source := self._to_copy(value, stage):
                    if (source, stage) not in self._copies:
                        pending.append((source, stage))
                        blocks.append(self._blocks[value])
                elif (source := value.producer()) and source not in self._placed:
                    pending.append((source, min(self._stages[source])))
        if blocks and max(blocks) != self._block:
            self._segment, self._block = self._segment + 1, max(blocks)
        for node, stage in sorted(due, key=lambda each: (self._places[each[0]], each[1])):
            self._place(node, stage)

    def _to_copy(self, value: ir.Value, stage: int) -> ir.Node | None:
        """The node that makes a value again on `stage`, unless the value is kept."""
        source = value.producer()
        return (
            source if source and value in self._blocks and stage in self._stages[source] else None
        )

    def _place(self, node: ir.Node, stage: int) -> None:
        """A node that has its place already is one of the forward pass, and is copied."""
        again = {
            value: self._copies[source, stage].outputs[value.index() or 0]
            for value in operands(node)
            if (source := self._to_copy(value, stage))
        }
        if node in self._placed:
            self._copies[node, stage], pairs = copy_node(self.program, node, "again")
            node = self._copies[node, stage]
            for old, new in pairs:
                new.metadata_props.pop(PHASES, None)  # it then runs in the phase that reads it
                if old in self.layouts.specs:
                    self.layouts.specs[new] = self.layouts.specs[old]
        for inner in nested(node):
            for position, value in enumerate(inner.inputs):
                if value in again:
                    inner.replace_input_with(position, again[value])
        if self._segment:
            node.metadata_props[ops.SEGMENT] = str(self._segment)
        self._placed[node] = None


def _is_repeatable(node: ir.Node) -> bool:
    """A random op would draw other numbers, and nothing is known of a custom op's subgraphs."""
    return not is_arithmetic(node) and not any(
        draws(inner) or (inner.domain and any(subgraphs(inner))) for inner in nested(node)
    )
