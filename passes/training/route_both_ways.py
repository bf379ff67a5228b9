"""As `route_attention`, but a ring also takes the place of its attention's backward nodes.

    p  = Softmax (MatMul (q, k))       y, peak, total = RingAttention (q, k, v)
    y  = MatMul (p, v)            →    dq, dk, dv = RingAttentionGrad (q, k, v, y, peak, total, dy)
    dv = MatMul (pT, dy) ...

So neither the scores nor other ranks' keys and values wait for the backward pass.
"""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.analysis.attention import FoundAttention
from graphshard.autodiff import forward_of
from graphshard.autodiff.backward import BackwardBuilder, gradient_terms
from graphshard.autodiff.ring import RING_GRADIENT, backward_rule
from graphshard.graph.facts import known_shape, set_shape
from graphshard.graph.marks import role_of
from graphshard.graph.op import NoRule, Op
from graphshard.graph.phases import given_phases, set_phases
from graphshard.passes.propagate.route_attention import RouteAttention
from graphshard.passes.results import BoundRules
from graphshard.passes.training.results import AllOps, BackwardPass
from graphshard.rules.forms.running_softmax import wide_type
from graphshard.rules.op_sharding import OpSharding, slots_of
from graphshard.rules.ops.attention_parts import VALUE
from graphshard.rules.ops.ring import Ring, RingInput
from graphshard.rules.rule import RULES


class RouteBothWays(RouteAttention):
    name = "route_both_ways"

    backward: BackwardPass
    all_ops: AllOps

    def run(self) -> BoundRules:
        everything, gradients = self.all_ops.op_shardings, self.backward.gradients
        self._of_node = {sharding.node: sharding for sharding in everything}
        self._places = {sharding.node: at for at, sharding in enumerate(everything)}
        self._kept = self.constraints.pinned | gradients.keys()
        bound = super().run()
        everything[:] = self._routed(everything)
        for value, gradient in list(gradients.items()):
            if value.graph is None or gradient.graph is None:
                del gradients[value]
        return bound

    def _ring(self, attention: FoundAttention) -> None:
        ring, uses = self._read_ring(attention, self._kept)
        terms = _terms(uses)
        _check_readers(attention, set(terms.values()))
        if not terms:
            self._become_ring(attention, ring.rule(), uses)
            return
        node = attention.end.node
        self._add_statistics(node, ring)
        forward = self._become_ring(attention, ring.rule(statistics=True), uses)
        self._lay_out(forward, self._add_backward(node, ring, terms))

    def _add_statistics(self, node: ir.Node, ring: Ring) -> None:
        node.resize_outputs(3)
        y = node.outputs[0]
        for value, name in zip(node.outputs[1:], ("peak", "total"), strict=True):
            value.name = self.program.name(f"{y.name}/{name}")
            value.type = ir.TensorType(wide_type(y.dtype))
            set_shape(value, ring.column_shape)

    def _add_backward(self, node: ir.Node, ring: Ring, terms: dict[int, ir.Value]) -> OpSharding:
        """Each term's own node becomes an Identity, since other ops' ports hold its result."""
        ends = {maker: at for at, term in terms.items() if (maker := term.producer())}
        first, wanted = min(ends, key=self._places.__getitem__), list(ends.values())
        b = BackwardBuilder(self.program, first, f"{node.outputs[0].name}/grad")
        b.origin = node
        gradients = b.node(
            RING_GRADIENT,
            [*node.inputs, *node.outputs, self.backward.gradients[node.outputs[0]]],
            like=[(terms[at].dtype, known_shape(terms[at])) for at in wanted],
        )
        if phases := given_phases(first):
            set_phases(b.nodes[-1], phases)
        for end, gradient in zip(ends, gradients, strict=True):
            end.op_type = "Identity"
            end.attributes.clear()
            end.resize_inputs(1)
            end.replace_input_with(0, gradient)
            rule = RULES["Identity"](Op(end))
            self._replaced[self._of_node[end]] = [OpSharding(end, rule, slots_of(end), end.outputs)]
        backward = self._bind_ring(b.nodes[-1], backward_rule(ring, len(node.inputs), wanted))
        self._replaced[self._of_node[first]].insert(0, backward)
        return backward

    def _lay_out(self, forward: OpSharding, backward: OpSharding) -> None:
        """Split both as the queries are, and a trained bias with them, so its gradient stays."""
        constraints = self.constraints
        for sharding in forward, backward:
            queries = sharding.operands[0]
            splits = sharding.free_splits(queries, constraints.of(queries.value))
            constraints.layouts[sharding] = constraints.layouts[sharding].merging(splits)
        for port in forward.operands[VALUE + 1 :]:
            trained = port.value in self.backward.gradients and not port.value.is_initializer()
            if trained and port.value not in constraints.pinned:
                constraints.specs[port.value] = forward.lift(port, constraints.layouts[forward])


def _terms(uses: Sequence[RingInput]) -> dict[int, ir.Value]:
    """What the attention adds to the gradient of each operand that has one, by position."""
    found: dict[int, ir.Value] = {}
    for reader, value in dict.fromkeys(uses):
        terms = gradient_terms(reader).get(value, []) if value else []
        positions = [at for at, use in enumerate(uses) if use == (reader, value)]
        if terms and len(terms) != len(positions):
            raise NoRule("the gradient of one of its operands comes in several parts")
        found |= dict(zip(positions, terms, strict=False))
    return {at: term for at, term in found.items() if term.graph is not None}


def _check_readers(attention: FoundAttention, terms: set[ir.Value]) -> None:
    """Whatever is made from the scores must end in the result, or in one of the `terms`."""
    own = {sharding.node for sharding in attention.op_shardings}
    if any(map(role_of, own)):
        raise NoRule("its scores are detached, or have a backward pass of their own")
    seen = {*attention.scores, *terms, attention.end.results[0].value}
    waiting = list(attention.scores)
    while waiting:
        for node in waiting.pop().consumers():
            if node not in own and forward_of(node) not in own:
                raise NoRule("its scores or their gradients have other uses")
            waiting += [value for value in node.outputs if value not in seen]
            seen.update(node.outputs)
