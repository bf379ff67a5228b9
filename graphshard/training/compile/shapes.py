"""The types and shapes of a model's values, which a file need not declare."""

import onnx_ir as ir

from graphshard.graph.facts import values
from graphshard.graph.program import Program
from graphshard.passes.context import Context
from graphshard.passes.manager import PassManager
from graphshard.passes.prepare.canonicalize import Canonicalize
from graphshard.passes.prepare.infer_sizes import InferSizes
from graphshard.plan.syntax import Plan
from graphshard.sharding import Mesh


def inferred_values(model: ir.Model) -> dict[str | None, ir.Value]:
    """The values of a copy of `model`, by name."""
    context = Context(Program(model.clone()), Plan(Mesh({"dp": 1})), [])
    manager = PassManager((Canonicalize, InferSizes), context)
    manager.run()
    return {value.name: value for value in values(manager.graph)}
