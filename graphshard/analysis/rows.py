"""Which values are made row by row, so that cutting a batch into parts cuts them too."""

import onnx_ir as ir

from graphshard.graph.facts import constant_of, contents_of, is_floating, reads, shape_of
from graphshard.graph.op import Op, op_name
from graphshard.graph.program import Program
from graphshard.sharding.size import Size, evaluate, product, symbols

_SELECTING = ("NonZero", "Compress")
# Ops that keep a dimension, but combine what lies along it.
_ALONG_AXIS = {"Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax", "TopK"}
_MANY = 720_720  # a size that anything small divides


class Rows:
    """Sorts the values of the main graph. Those in none of the sets are the same for any rows."""

    def __init__(self, program: Program) -> None:
        graph = program.graph
        inputs = {value: shape[0] for value in graph.inputs if (shape := shape_of(value))}
        #: The number of rows.
        self.count: Size = next(iter(inputs.values()), 1)
        self._symbols = {name for size in inputs.values() for name in symbols(size)}
        #: With a fixed batch size, shapes do not tell where the rows are.
        self.fixed = not self._symbols
        #: Values with a part for each row, which no other row changes.
        self.rowwise = set(inputs)
        #: Values that are a function of the whole batch, such as a sum over it.
        self.pooled: set[ir.Value] = set()
        #: Integers that follow from the number of rows.
        self.sizes: set[ir.Value] = set()
        self._positions: set[ir.Value] = set()  # integers that say which row they are for
        self._origins = program.symbols.origins
        for node in graph:
            self._sort(node)

    def varies(self, value: ir.Value) -> bool:
        return value in self.rowwise or value in self.pooled or value in self.sizes

    def degree(self, size: Size) -> int | None:
        """0 for a size that the rows do not change, 1 for one in proportion, and else None."""
        one, two = (
            evaluate(size, dict.fromkeys(self._symbols, n * _MANY), _MANY + 1) for n in (1, 2)
        )
        return 0 if two == one else 1 if two == 2 * one else None

    def _sort(self, node: ir.Node) -> None:
        name = op_name(node)
        read = set(filter(None, node.inputs[:1]) if name == "CastLike" else reads(node))
        if name in _SELECTING and read & self.rowwise and not self.fixed:
            self._symbols |= {s for s, o in self._origins.items() if o.value in node.outputs}
        for value in filter(lambda value: value.name, node.outputs):
            contents, degree = contents_of(value), self._degree_of(value, read)
            if contents is not None and not is_floating(value) and None not in contents.flat:
                if any(self.degree(size) != 0 for size in contents.flat):
                    self.sizes.add(value)
            elif degree == 1 and not read & self.pooled and not self._mixes(node):
                self.rowwise.add(value)
                numbers = name in ("Range", "NonZero") or read & self._positions
                if numbers and not is_floating(value):
                    self._positions.add(value)
            elif any(map(self.varies, read)):
                self.pooled.add(value)

    def _degree_of(self, value: ir.Value, read: set[ir.Value]) -> int | None:
        if (shape := shape_of(value)) is None:
            return None
        if self.fixed:
            has_room = product(shape) != 1 or (self.count == 1 and len(shape) > 0)
            return int(has_room and not read.isdisjoint(self.rowwise))
        return self.degree(product(shape))

    def _mixes(self, node: ir.Node) -> bool:
        """Whether a row of the result may come from other rows."""
        op, name = Op(node), op_name(node)
        if not op.has(0) or op.input() not in self.rowwise or not (shape := shape_of(op.input())):
            return False

        def given(index: int, default: int) -> list[int]:
            known = constant_of(op.input(index)) if op.has(index) else None
            return [default] if known is None else known.ravel().tolist()

        if name in _ALONG_AXIS:
            axes = [op.attribute("axis", -1)]
        elif name == "CumSum":
            axes = given(1, 0)
        elif name == "Slice" and min(given(4, 1)) < 0:
            axes = given(3, 0)
        elif name in ("Gather", "GatherElements") and op.input(1) not in self._positions:
            axes = [op.axis()]
        elif name == "GatherND" and op.input(1) not in self._positions:
            axes = [op.attribute("batch_dims", 0)]
        else:
            return False
        return any(self.degree(shape[axis]) != 0 for axis in axes)
