"""Take the loss over a large vocabulary in pieces, so that the whole logits are never made.

    logits = MatMul (h, w)
    loss   = SoftmaxCrossEntropyLoss (logits, labels)
    h/grad = Gemm (logits/grad, w)       →     loss, h/grad, w/grad = ProjectedLoss (h, labels, w)
    w/grad = Gemm (h, logits/grad)

The new op is split as the product was planned. `localize` spells it out.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphshard.analysis.projection import Projection, Read, find_projection
from graphshard.autodiff import is_backward
from graphshard.autodiff.backward import gradient_terms
from graphshard.graph.builder import Builder
from graphshard.graph.facts import known_shape, shape_of
from graphshard.graph.marks import role_of
from graphshard.graph.op import Op
from graphshard.graph.phases import given_phases, set_phases
from graphshard.graph.program import remove_node
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import BoundRules
from graphshard.passes.training.added import added_inputs, is_of_model
from graphshard.passes.training.projected_loss import CLASS, FEATURE, projected_loss_rule
from graphshard.passes.training.results import BackwardPass, LossSums, TrainingSetup
from graphshard.plan.constraints import Constraints
from graphshard.rules.op_sharding import OpSharding, slots_of
from graphshard.rules.rule import RULES

LARGE_VOCABULARY = 8192


class FuseLoss(Pass):
    name = "fuse_loss"
    requires = GraphState.PROPAGATED

    setup: TrainingSetup
    loss: LossSums
    backward: BackwardPass
    bound: BoundRules
    constraints: Constraints

    def run(self) -> BoundRules:
        if self.setup.loss not in ("cross-entropy", "causal-lm") or not (found := self._find()):
            return self.bound
        projection, labels = found
        reads = projection.hidden, projection.weight, projection.bias
        olds = [self.loss.value, *(read and _gradient_through(read) for read in reads)]
        node = self._add_node(projection, labels, olds)
        rule = projected_loss_rule(Op(node), projection, self.setup.label_smoothing)
        fused = OpSharding(node, rule, slots_of(node), node.outputs)
        planned = [
            split
            for port in fused.operands
            for split in fused.project(port, self.constraints.of(port.value))
        ]
        if any(split.dim == fused.numbers[FEATURE] for split in planned):
            remove_node(node)  # the logits are partial sums
            return self.bound
        self.constraints.layouts[fused] = fused.unsplit(self.mesh).merging(
            split for split in planned if split.dim == fused.numbers[CLASS]
        )

        last, replaced = self.loss.value.producer(), {}
        for old, new in zip(olds, node.outputs, strict=True):
            if old is not None:
                self.constraints.specs[new] = self.constraints.of(old)
                replaced[old.producer()] = _become_identity(old, new)
        self.program.remove_unused()
        self.constraints.pinned -= {v for v in self.constraints.pinned if v.graph is None}
        kept = []
        for sharding in self.bound.op_shardings:
            kept += [fused] * (sharding.node is last)
            kept += [replaced.get(sharding.node, sharding)] * (sharding.node.graph is not None)
        return BoundRules(kept, self.bound.dimensions)

    def _find(self) -> tuple[Projection, ir.Value] | None:
        """The projection, and the labels in the shape of its rows."""
        losses = (n for n in self.graph if n.op_type == "SoftmaxCrossEntropyLoss")
        (op,) = (Op(node) for node in losses if not is_of_model(node) and not is_backward(node))
        classes, projection = op.shape()[1], find_projection(op.input(), _only_hands_on)
        if not projection or not isinstance(classes, int) or classes < LARGE_VOCABULARY:
            return None
        if not self.backward.gradients.keys().isdisjoint(projection.quantization):
            return None
        if projection.hidden == projection.weight:
            return None
        rows = known_shape(projection.hidden.value)[:-1]
        labels = (op.input(1), *self._added("labels"))
        return next(((projection, each) for each in labels if shape_of(each) == rows), None)

    def _added(self, role: str) -> Iterator[ir.Value]:
        name = added_inputs(self.graph).get(role)
        return (value for value in self.graph.inputs if value.name == name)

    def _add_node(
        self, projection: Projection, labels: ir.Value, olds: Sequence[ir.Value | None]
    ) -> ir.Node:
        last = self.loss.value.producer()
        assert last is not None
        operands = [projection.hidden.value, labels, next(self._added("scale"), None)]
        operands += [projection.bias and projection.bias.value, projection.weight.value]
        b = Builder(self.program, last)
        b.node(
            "ProjectedLoss",
            [*operands, *projection.quantization],
            results=[old is not None for old in olds],
            like=[(old.dtype, shape_of(old)) if old else (None, None) for old in olds],
        )
        node = b.nodes[-1]
        node.name = projection.product.name
        if phases := given_phases(last):
            set_phases(node, phases)
        return node


def _only_hands_on(node: ir.Node) -> bool:
    """Whether the node's gradient is the usual one, and comes from a single reader."""
    readers = [use for use in node.outputs[0].uses() if not is_backward(use.node)]
    return len(readers) == 1 and not role_of(node)


def _gradient_through(read: Read) -> ir.Value | None:
    """One reader's part of a gradient."""
    (term,) = gradient_terms(read.node).get(read.value, [None])
    return term


def _become_identity(old: ir.Value, new: ir.Value) -> OpSharding:
    """The node keeps its result, which other ops' ports hold."""
    node = old.producer()
    assert node is not None
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_inputs(1)
    node.replace_input_with(0, new)
    return OpSharding(node, RULES["Identity"](Op(node)), slots_of(node), node.outputs)
