"""Give every value a symbolic shape, and every small tensor of sizes its elements.

    x: float[batch, seq, 768]                  x: float[batch, seq, 768]
    y = Reshape (x, [-1, 768])           →     y: float[batch*seq, 768]

Sizes that an op needs equal become one. Whatever is assumed on the way is recorded, and
`fold_sizes` has it checked at run time.
"""

from collections import defaultdict

from graphshard.graph.inference import GraphInference
from graphshard.graph.shapes.schemas import is_known
from graphshard.graph.shapes.symbols import Origin
from graphshard.passes.context import GraphState, Pass
from graphshard.sharding.size import Size
from graphshard.strategies.table import may_split

# Exporters write these for "any size", not for one size that several inputs share.
_NAMELESS = {None, "", "?", "-1", "None", "none", "unk", "dynamic"}


class InferSizes(Pass):
    name = "infer_sizes"
    requires, ensures = GraphState.CANONICAL, GraphState.SIZED

    def run(self) -> None:
        self.program.symbols.is_split = self._is_split
        self.program.symbols.typical = self._typical
        self._name_input_sizes()
        self.program.inference.undeclared = {  # onnxruntime only warns if these are wrong
            value
            for value in self.graph.outputs
            if not value.uses() and (node := value.producer()) and is_known(node)
        }
        inference = GraphInference(self.program)
        inference.infer(self.graph)
        if inference.rejected:
            first, *others = inference.rejected.values()
            more = f" (and {len(others)} more)" if others else ""
            self.warn(f"shape inference fails, so this runs whole: {first}{more}")

    def _is_split(self, origin: Origin) -> bool:
        """Strategies split the sizes of inputs. One that the run computes may well be 1."""
        is_input = origin.value.is_graph_input() and origin.value.graph is self.graph
        return is_input and may_split(self.mesh, origin)

    def _typical(self, origin: Origin) -> int | None:
        if origin.dim is None or origin.value.graph is not self.graph:
            return None
        return self.plan.input_sizes.get((origin.value.name or "", origin.dim))

    def _name_input_sizes(self) -> None:
        """Dimensions of one name are one size, unless they differ in the typical inputs."""
        inference, symbols = self.program.inference, self.program.symbols
        namesakes = defaultdict[str, list[Size]](list)
        for value in list(self.graph.inputs):
            if value.shape is None:
                continue
            shape: list[Size] = []
            for dim, declared in enumerate(value.shape):
                if isinstance(declared, int) and declared >= 0:
                    shape.append(declared)
                    continue
                name = str(declared) if isinstance(declared, int) else declared.value
                hint = f"{value.name}_{dim}" if name in _NAMELESS else name
                size = symbols.new(Origin(value, dim), hint)
                if name and name not in _NAMELESS:
                    inference.named.setdefault(name, size)
                    alike = (each for each in namesakes[name] if not symbols.differ(each, size))
                    if (first := next(alike, None)) is None:
                        namesakes[name].append(size)
                    else:
                        size = symbols.equate(first, size, always=True)
                shape.append(size)
            inference.give(value, shape)
