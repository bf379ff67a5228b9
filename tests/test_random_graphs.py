"""Random graphs, meshes and specs give the unsharded answer. The seed is fixed."""

import math

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from tests.harness import assert_same, check_on_ranks, run_stock, shard

MESHES = ["x=2", "x=3", "x=4", "x=2,y=2", "x=2,y=3", "x=2,y=1,z=2", "dp=2,x=2", "tp=2,x=2"]
LENGTHS = [1, 2, 3, 4, 5, 6, 8]


class RandomGraph:
    """Grows a graph node by node, knowing each value's shape for the one feed."""

    def __init__(self, draw):
        self.draw, self.random = draw, np.random.default_rng(0)
        self.nodes, self.inputs, self.initializers, self.feed, self.shapes = [], [], [], {}, {}
        self.symbolic = draw(st.sets(st.sampled_from(LENGTHS)))
        self.count = 0

    def pick(self, options):
        return self.draw(st.sampled_from(list(options)))

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def constant(self, values, dtype=np.int64):
        self.initializers.append(numpy_helper.from_array(np.array(values, dtype), self.name()))
        return self.initializers[-1].name

    def source(self, shape, weight=None):
        array = self.random.standard_normal(shape).astype(np.float32)
        if self.draw(st.booleans()) if weight is None else weight:
            name = self.constant(array, np.float32)
        else:
            name = self.name()
            dims = [f"n{size}" if size in self.symbolic else size for size in shape]
            self.inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims))
            self.feed[name] = array
        self.shapes[name] = tuple(shape)
        return name

    def operand(self, shape):
        same = [name for name, other in self.shapes.items() if other == tuple(shape)]
        return self.pick(same) if same and self.draw(st.booleans()) else self.source(shape)

    def node(self, op, inputs, shape=None, **attributes):
        name = self.name()
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def grow(self):
        x = self.pick(list(self.shapes)[-3:])
        shape = list(self.shapes[x])
        steps = [self.unary, self.binary, self.unsqueeze, self.branch, self.loop]
        if shape:
            steps += [self.matmul, self.matmul, self.transpose, self.reshape, self.reshape]
            steps += [self.reduce, self.normalize, self.slice, self.concat, self.split]
            steps += [self.gather, self.pad, self.size_as_data, self.times_vector]
        if math.prod(shape) <= 2000:
            self.pick(steps)(x, shape, self.draw(st.integers(0, max(len(shape) - 1, 0))))

    def unary(self, x, shape, dim):
        self.node(self.pick(["Tanh", "Neg", "Relu", "Identity"]), [x], shape)

    def binary(self, x, shape, dim):
        other = [self.pick([size, size, 1]) for size in shape[self.pick([0, dim]) :]]
        self.node(self.pick(["Add", "Sub", "Mul", "Max"]), [x, self.operand(other)], shape)

    def unsqueeze(self, x, shape, dim):
        shape.insert(dim, 1)
        wider = self.node("Unsqueeze", [x, self.constant([dim])], shape)
        shape[dim] = self.pick([1, 2, 3])
        self.node("Expand", [wider, self.constant(shape)], shape)

    def matmul(self, x, shape, dim):
        columns = self.pick(LENGTHS)
        batch = self.pick([[], shape[:-2]])
        self.node("MatMul", [x, self.operand([*batch, shape[-1], columns])], [*shape[:-1], columns])

    def times_vector(self, x, shape, dim):
        if len(shape) > 1 and self.pick([0, 1]):
            shape[-2:] = shape[-1], shape[-2]
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            x = self.node("Transpose", [x], shape, perm=order)
        self.node("MatMul", [x, self.operand(shape[-1:])], shape[:-1])

    def transpose(self, x, shape, dim):
        order = self.draw(st.permutations(range(len(shape))))
        self.node("Transpose", [x], [shape[at] for at in order], perm=order)

    def reshape(self, x, shape, dim):
        run = math.prod(shape[dim : dim + 2])
        first = self.pick(size for size in range(1, run + 1) if run % size == 0)
        middle = self.pick([[run], [first, run // first]])
        target = [*[0] * dim, *middle[:-1], -1, *shape[dim + 2 :]]
        self.node("Reshape", [x, self.constant(target)], [*shape[:dim], *middle, *shape[dim + 2 :]])

    def reduce(self, x, shape, dim):
        keep = self.pick([0, 1])
        shape[dim : dim + 1] = [1] * keep
        op = self.pick(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"])
        self.node(op, [x, self.constant([dim])], shape, keepdims=keep)

    def normalize(self, x, shape, dim):
        self.node(self.pick(["Softmax", "LogSoftmax"]), [x], shape, axis=dim)

    def slice(self, x, shape, dim):
        bounds = st.integers(-shape[dim] - 1, shape[dim] + 1)
        start, stop, step = self.draw(bounds), self.draw(bounds), self.pick([1, 1, 2, -1])
        kept = len(range(shape[dim])[start:stop:step])
        if kept:
            shape[dim] = kept
            self.node("Slice", [x, *(self.constant([n]) for n in (start, stop, dim, step))], shape)

    def concat(self, x, shape, dim):
        other = list(shape)
        other[dim] = self.pick([shape[dim], 1, 3])
        shape[dim] += other[dim]
        self.node("Concat", [x, self.operand(other)], shape, axis=dim)

    def split(self, x, shape, dim):
        if shape[dim] > 1:
            first = self.pick([shape[dim] // 2, 1])
            lengths, names = [first, shape[dim] - first], [self.name(), self.name()]
            self.nodes.append(
                helper.make_node("Split", [x, self.constant(lengths)], names, axis=dim)
            )
            for name, length in zip(names, lengths, strict=True):
                self.shapes[name] = (*shape[:dim], length, *shape[dim + 1 :])

    def gather(self, x, shape, dim):
        ids = self.draw(st.lists(st.integers(-shape[dim], shape[dim] - 1), min_size=1, max_size=4))
        shape[dim] = len(ids)
        self.node("Gather", [x, self.constant(ids)], shape, axis=dim)

    def pad(self, x, shape, dim):
        pads = [self.pick([0, 1, 2]), self.pick([0, 1])]
        shape[dim] += sum(pads)
        self.node("Pad", [x, self.constant(pads), "", self.constant([dim])], shape)

    def size_as_data(self, x, shape, dim):
        size = self.node("Gather", [self.node("Shape", [x]), self.constant(dim)])
        self.node("Div", [x, self.node("Cast", [size], to=onnx.TensorProto.FLOAT)], shape)

    def _subgraph(self, op, inputs, formals=(), passed=()):
        end = self.name()
        outputs = [*passed, helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, None)]
        return helper.make_graph([helper.make_node(op, inputs, [end])], end, formals, outputs)

    def branch(self, x, shape, dim):
        total = self.node("ReduceSum", [x], keepdims=0)
        # Far from any sum, so that rounding cannot change the branch.
        condition = self.node("Greater", [total, self.constant(self.pick([-1e9, 1e9]), np.float32)])
        then, otherwise = (
            self._subgraph("Add", [x, self.operand(shape)]),
            self._subgraph("Tanh", [x]),
        )
        self.node("If", [condition], shape, then_branch=then, else_branch=otherwise)

    def loop(self, x, shape, dim):
        kinds = onnx.TensorProto.INT64, onnx.TensorProto.BOOL, onnx.TensorProto.FLOAT
        formals = [
            helper.make_tensor_value_info(self.name(), kind, dims)
            for kind, dims in zip(kinds, ([], [], None), strict=True)
        ]
        op, other = ("MatMul", [shape[-1]] * 2) if shape and self.pick([0, 1]) else ("Sub", shape)
        body = self._subgraph(op, [formals[2].name, self.operand(other)], formals, [formals[1]])
        self.node("Loop", [self.constant(2), self.constant(True, bool), x], shape, body=body)

    def model(self):
        used = {name for node in self.nodes for name in node.input}
        ends = [n.output[0] for n in self.nodes if n.output[0] not in used]
        outputs = [
            helper.make_tensor_value_info(
                name, onnx.TensorProto.FLOAT, [None] * len(self.shapes[name])
            )
            for name in ends
        ]
        graph = helper.make_graph(self.nodes, "random", self.inputs, outputs, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


@st.composite
def problems(draw, meshes=MESHES):
    graph = RandomGraph(draw)
    first = graph.source(draw(st.lists(st.sampled_from(LENGTHS), min_size=1, max_size=3)), False)
    graph.unary(first, graph.shapes[first], 0)
    for _ in range(draw(st.integers(1, 8))):
        graph.grow()
    mesh = graph.pick(meshes)
    axes = [entry.split("=")[0] for entry in mesh.split(",")]
    entries = []
    named = st.sampled_from([name for name, shape in graph.shapes.items() if shape])
    for name in draw(st.lists(named, min_size=1, max_size=4, unique=True)):
        dims = [[] for _ in graph.shapes[name]]
        for axis in draw(st.permutations(axes))[: draw(st.integers(1, len(axes)))]:
            graph.pick(dims).append(axis)
        entries.append(f"{name}={','.join('+'.join(dim) or '_' for dim in dims)}")
    return graph.model(), graph.feed, mesh, entries


def agrees(problem):
    model, feed, mesh, entries = problem
    note(onnx.printer.to_text(model))
    sharded = shard(model, mesh, *entries)
    onnx.checker.check_model(sharded.model.proto)
    # onnxruntime's optimizer gets some of the original graphs wrong.
    expected = run_stock(model, feed, optimize=False)
    for optimize in True, False:
        assert_same(sharded.run_unrolled(feed, optimize), expected)


def seeded(examples):
    unhurried = {"deadline": None, "suppress_health_check": list(HealthCheck)}
    unhurried["phases"] = [Phase.generate]  # shrinking a graph takes minutes
    return settings(max_examples=examples, derandomize=True, database=None, **unhurried)


@seeded(150)
@given(problems())
def test_random_graphs(problem):
    agrees(problem)


@pytest.mark.parametrize("mesh", ["x=3", pytest.param("x=2,y=2", marks=pytest.mark.full)])
def test_random_graphs_on_ranks(mesh):
    drawn = []

    @seeded(30)
    @given(problems([mesh]))
    def draw(problem):
        model, feed, _, entries = problem
        drawn.append((model, feed, entries))

    draw()
    assert {"AllGather", "AllReduce", "AllToAll"} <= set(check_on_ranks(drawn, mesh).collectives)


@pytest.mark.full
@seeded(1000)
@given(problems())
def test_many_random_graphs(problem):
    agrees(problem)
