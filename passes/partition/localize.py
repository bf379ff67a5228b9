"""Turn global shapes into a rank's own, and each node into its local form.

    q: [batch, (12:tp)(64)]                    q: [batch, 384]
    h = Reshape (q, [-1, 12, 64])        →     h = Reshape <allowzero = 1> (q, [batch, 6, 64])

Collectives get their counts. Local sizes are computed from the global ones and the coordinates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from graphshard.format import ops
from graphshard.format.manifest import Boundary
from graphshard.graph.builder import Builder
from graphshard.graph.facts import all_nodes, mark_arithmetic, set_contents, set_shape, subgraphs
from graphshard.graph.op import Op
from graphshard.graph.program import KEPT, remove_node
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import BoundRules, Flops, Layouts, ModelBoundaries
from graphshard.rules.forms.statistics import extreme
from graphshard.rules.forms.steps import localize_step
from graphshard.rules.local import Local
from graphshard.rules.op_sharding import OpSharding
from graphshard.sharding import ReshardStep, ShardingSpec
from graphshard.sharding.size import Size, maximum
from graphshard.sharding.spec import own_coordinates

_FLOPS = "global flops"


class Localize(Pass):
    name = "localize"
    requires, ensures = GraphState.LOWERED, GraphState.LOCAL

    bound: BoundRules
    layouts: Layouts
    boundaries: ModelBoundaries

    def run(self) -> tuple[ModelBoundaries, Flops]:
        self._me = own_coordinates(self.mesh)
        for value, spec in self.layouts.specs.items():
            if spec.axes:
                set_shape(value, spec.local_shape(self._me))
                set_contents(value, None)
        collectives = [node for node in all_nodes(self.graph) if node.domain == ops.DOMAIN]
        for sharding in self.bound.op_shardings:
            self._localize_op(sharding, self.layouts.ops[sharding])
        for node in collectives:
            self._localize_collective(node)
        flops = Flops(_total_flops(self.graph))
        outputs = list(self._with_shapes(self.boundaries.outputs))
        self.program.remove_unused()
        return ModelBoundaries(self.boundaries.inputs, outputs), flops

    def _localize_op(self, sharding: OpSharding, layout: ShardingSpec) -> None:
        node = sharding.node
        rule = sharding.rule
        if rule.is_virtual or (layout.splits and (rule.local or rule.fragile)):
            b = Builder(self.program, node)
            results = self._local_form(sharding.local(b, layout), sharding, layout)
            self._replace(node, b, results)
            node = b.nodes[-1]
        if rule.flops:
            whole = sharding.unsplit(layout.mesh)
            node.meta[_FLOPS] = sharding.flops(whole, self._me)
            node.metadata_props[ops.FLOPS] = str(sharding.flops(layout, self._me))

    def _local_form(
        self, local: Local, sharding: OpSharding, layout: ShardingSpec
    ) -> Sequence[ir.Value | None]:
        def build() -> Sequence[ir.Value | None]:
            made = sharding.rule.local(local) if sharding.rule.local else local.same()
            return [made] if isinstance(made, ir.Value) else made

        if not sharding.rule.fragile:
            return build()

        def neutral(b: Builder, at: int) -> ir.Value:
            return local.filled(b, at, _neutral(sharding.rule.reduction, sharding.node.outputs[at]))

        return local.results_unless_empty(sharding.smallest_share(layout, self._me), build, neutral)

    def _localize_collective(self, node: ir.Node) -> None:
        op, spec = Op(node), self.layouts.spec
        step = ReshardStep(
            op.type, tuple(op.attribute("axes")), spec(op.input()), spec(op.outputs[0])
        )
        carries = node.metadata_props[ops.CARRIES]
        b = Builder(self.program, node, carries)
        self._replace(node, b, [localize_step(b, op.input(), step, carries)])

    def _replace(self, node: ir.Node, b: Builder, results: Sequence[ir.Value | None]) -> None:
        taken: set[ir.Value] = set()
        for old, new in zip(node.outputs, results, strict=False):
            if not old.name or new is None:
                continue
            if new in taken or new.producer() not in b.nodes:
                new = b.Identity(new)
            if new.dtype != old.dtype:
                raise TypeError(
                    f"the local form of {node.op_type} gives {new.dtype}, not {old.dtype}"
                )
            taken.add(new)
            self.layouts.replace(old, new)
        if missing := [value.name for value in node.outputs if value.uses()]:
            raise TypeError(f"the local form of {node.op_type} does not give {missing}")
        # Reports and profiles then speak of the node that the user knows.
        heir = next((n for n in reversed(b.nodes) if n.op_type == node.op_type), None)
        if heir is not None:
            heir.name = node.name
            heir.metadata_props.update(node.metadata_props)
        remove_node(node)

    def _with_shapes(self, outputs: Sequence[Boundary]) -> Iterator[Boundary]:
        """An output that stays on the ranks needs its whole shape beside it."""
        b = Builder(self.program, self.graph, "shape")
        for end in outputs:
            if end.shard and end.spec:
                end = replace(end, shape=b.Identity(end.spec.shape).name)
                mark_arithmetic(b.nodes[-1])
                b.nodes[-1].meta[KEPT] = True
            yield end


def _neutral(reduction: str, value: ir.Value) -> float:
    """What a rank with nothing to reduce contributes."""
    if reduction in ("sum", "prod") or value.dtype == ir.DataType.BOOL:
        return int(reduction in ("prod", "min"))
    return extreme(value, reduction)


def _total_flops(graph: ir.Graph) -> Size:
    """Counts the dearer branch of an If, and one trip of a Loop."""
    total: Size = 0
    for node in graph:
        inner: Size = 0
        for body in subgraphs(node):
            inner = maximum(inner, _total_flops(body))
        total += node.meta.get(_FLOPS, 0) + inner
    return total
