"""Cutting a packed projection in its weights."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.defaults import OVERRIDABLE
from graphshard.graph.facts import shape_of
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.program import Program, replace_value
from graphshard.graph.stored import SlicedTensor
from graphshard.sharding.size import Shape, product, with_length

PART_OF = "part of"  # on a piece of a packed value, the name of that value
_MAX_JOINED = 4  # more parts would make products too thin to be fast
_MAX_DEPTH = 16  # nodes between a weight and the cut

# Builds the elements from a start to a stop of one dimension of a value.
Piece = Callable[[Builder, int, int], ir.Value]


class Unpacker:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._slices: dict[tuple[ir.Value, int, int, int], ir.Value] = {}

    def pieces(self, value: ir.Value, dim: int, depth: int = 0) -> Piece:
        """Raises NoRule unless slices of weights make each piece, with no work done twice."""
        if value.is_initializer() and OVERRIDABLE not in value.meta:
            return self.pieces_of_weight(value, dim)
        if value.is_initializer() and _is_second_factor(value):  # thin: each run picks its part
            return lambda b, start, stop: b.Gather(value, np.arange(start, stop), axis=dim)
        node = value.producer()
        shared = depth and len(value.uses()) > 1
        if node is None or shared or value.is_graph_output() or depth > _MAX_DEPTH:
            raise NoRule("it is needed whole")
        op = Op(node)
        length, shape = _length(op.result_shape(), dim), op.result_shape()
        cuts = {
            at: (self.pieces(op.input(at), own, depth + 1), _length(op.shape(at), own))
            for at, own in _operand_dims(op, dim).items()
        }

        def piece(b: Builder, start: int, stop: int) -> ir.Value:
            inputs = list(op.inputs)
            for at, (cut, own) in cuts.items():
                inputs[at] = cut(b, start * own // length, stop * own // length)
            made = _rebuild(b, op, inputs, with_length(shape, dim, stop - start))
            made.meta[PART_OF] = value.name
            return made

        return piece

    def pieces_of_weight(self, weight: ir.Value, dim: int) -> Piece:
        return lambda b, start, stop: self._slice(weight, dim, start, stop)

    def project_parts(self, concat: Op) -> None:
        """Turn each `Concat (a, b) @ w` into `a @ w[:n] + b @ w[n:]`, if all its readers allow."""
        joined, lengths = concat.outputs[0], [_length(shape, -1) for shape in concat.shapes()]
        unequal = len(set(lengths)) > 1  # equal parts are a factor of the dimension
        if concat.axis() != concat.rank() - 1 or not unequal or len(lengths) > _MAX_JOINED:
            return
        products = list(_projections(joined))
        cuts = [self.pieces(op.input(1), _summed_dim(op)) for op in products]
        spans = list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))
        for op, cut in zip(products, cuts, strict=True):
            b, terms = Builder(self._program, op.node, op.outputs[0].name), []
            for at, (start, stop) in enumerate(spans):
                part = concat.input(at)
                part.meta.setdefault(PART_OF, joined.name)
                if op.input() is not joined:
                    part = b.reshape(part, [*op.shape()[:-1], stop - start])
                bias = op.inputs[2:] if at == 0 else ()
                inputs = [part, cut(b, start, stop), *bias]
                terms.append(_rebuild(b, op, inputs, op.result_shape()))
            replace_value(op.outputs[0], reduce(b.Add, terms))

    def _slice(self, weight: ir.Value, dim: int, start: int, stop: int) -> ir.Value:
        if (key := (weight, dim, start, stop)) not in self._slices:
            assert weight.const_value is not None
            tensor = SlicedTensor(weight.const_value, dim, start, stop)
            self._slices[key] = self._program.initializer(f"{weight.name}/{start}:{stop}", tensor)
            self._slices[key].meta[PART_OF] = weight.name
        return self._slices[key]


def _projections(value: ir.Value) -> Iterator[Op]:
    """The products with a weight that sum over the last dimension. NoRule if others read it."""
    if value.is_graph_output():
        raise NoRule("it is needed whole")
    for node, position in value.uses():
        op, name = Op(node), op_name(node)
        if not position and name == "Reshape" and op.result_shape()[-1:] == op.shape()[-1:]:
            yield from _projections(op.outputs[0])
        elif position or name not in ("MatMul", "Gemm") or op.attribute("transA"):
            raise NoRule("it is needed whole")
        elif op.rank(1) != 2 or not op.dtype().is_floating_point() or not _is_weight(op.input(1)):
            raise NoRule("it is no projection")
        else:
            yield op


def _is_weight(value: ir.Value) -> bool:
    source = value.producer()
    is_flipped = source is not None and op_name(source) == "Transpose"
    return (Op(source).input() if source and is_flipped else value).is_initializer()


def _is_second_factor(weight: ir.Value) -> bool:
    """As `b` is in an adapter's `x @ a @ b`."""
    readers = weight.consumers()
    nodes = [*readers, *(Op(node).input().producer() for node in readers)]
    return all(node and op_name(node) == "MatMul" for node in nodes)


def _summed_dim(product: Op) -> int:
    return 1 if product.attribute("transB") else 0


def _length(shape: Shape, dim: int) -> int:
    if not isinstance(length := shape[dim], int) or not length:
        raise NoRule("its length is not fixed")
    return length


def _operand_dims(op: Op, dim: int) -> dict[int, int]:
    """The operands that have a dimension of the result, and where."""
    shape = op.result_shape()
    is_last = dim == len(shape) - 1

    def broadcasting(*positions: int) -> dict[int, int]:
        aligned = {at: dim + op.rank(at) - len(shape) for at in filter(op.has, positions)}
        return {at: own for at, own in aligned.items() if own >= 0 and op.shape(at)[own] != 1}

    match op_name(op.node):
        case "Add" | "Mul" | "Cast" | "Identity":
            return broadcasting(0, 1)
        case "Transpose":
            return {0: (op.attribute("perm") or range(op.rank())[::-1])[dim]}
        case "Reshape":
            for at, size in enumerate(op.shape()):
                starts_alike = product(op.shape()[:at]) == product(shape[:dim])
                if starts_alike and isinstance(size, int) and size % _length(shape, dim) == 0:
                    return {0: at}
        case "MatMul" if is_last and op.rank(1) > 1:
            return {1: op.rank(1) - 1}
        case "Gemm" if is_last:
            return {1: 0 if op.attribute("transB") else 1} | broadcasting(2)
        case "com.microsoft.MatMulNBits" if is_last and not op.attribute("weight_prepacked"):
            return dict.fromkeys(filter(op.has, (1, 2, 3, 5)), 0)
    raise NoRule("it is no projection")


def _rebuild(b: Builder, op: Op, inputs: Sequence[ir.Value | None], shape: Shape) -> ir.Value:
    if op.type == "Reshape" and inputs[0] is not None and shape_of(inputs[0]) != shape:
        return b.reshape(inputs[0], shape)
    if op.type == "Reshape":
        return b.Identity(inputs[0])
    attributes = dict(op.node.attributes) | ({"N": shape[-1]} if op.attribute("N") else {})
    like = [(op.outputs[0].dtype, shape)]
    (made,) = b.node(op.type, inputs, attributes, domain=op.node.domain, like=like)
    b.nodes[-1].metadata_props.update(op.node.metadata_props)
    return made
