"""Give every value a symbolic shape, and every small tensor of sizes its elements.

    x: float[batch, seq, 768]                  x: float[batch, seq, 768]
    y = Reshape (x, [-1, 768])           →     y: float[batch*seq, 768]

Sizes that an op needs equal become one. Whatever is assumed on the way is recorded, and
`fold_sizes` has it checked at run time.
"""

from functools import partial

from graphshard.graph.shapes.control import GraphInference
from graphshard.graph.shapes.symbols import Origin
from graphshard.passes.context import Pass
from graphshard.sharding.size import Size
from graphshard.strategies.table import may_split

# Exporters write these for "any size", not for one size that several inputs share.
_NAMELESS = {None, "", "?", "-1", "None", "none", "unk", "dynamic"}


class InferSizes(Pass):
    name = "infer_sizes"

    def run(self) -> None:
        self.program.symbols.is_split = partial(may_split, self.job.mesh)
        self._name_input_sizes()
        GraphInference(self.program).infer(self.graph)

    def _name_input_sizes(self) -> None:
        inference, symbols = self.program.inference, self.program.symbols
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
                    size = symbols.equate(inference.named.setdefault(name, size), size, always=True)
                shape.append(size)
            inference.give(value, shape)
