"""Differentiate a small model, run it in stock onnxruntime, and compare with torch autograd."""

import numpy as np
import onnx
import onnx_ir as ir
import torch

from graphshard.autodiff import differentiate
from graphshard.graph.builder import Builder
from graphshard.graph.facts import is_floating, shape_of
from graphshard.graph.program import Program
from graphshard.graph.publish import publish
from graphshard.passes.context import Context
from graphshard.passes.manager import PassManager
from graphshard.passes.partition.widen_vectors import WidenVectors
from graphshard.passes.prepare.canonicalize import Canonicalize
from graphshard.passes.prepare.fold_sizes import FoldSizes
from graphshard.passes.prepare.infer_sizes import InferSizes
from graphshard.passes.prepare.simplify import Simplify
from graphshard.passes.results import Layouts
from graphshard.plan.syntax import read_plan
from tests.harness import assert_same, make_model, run_stock


def prepare(model, mesh="tp=2"):
    """The passes of a model, stopped at the point where it is differentiated."""
    context = Context(Program(ir.from_proto(model)), read_plan(mesh, None, None))
    manager = PassManager([Canonicalize, InferSizes, Simplify, FoldSizes], context)
    manager.run(until=FoldSizes)
    return manager


def with_gradients(model, wrt, mesh="tp=2"):
    """The model with an output `d_NAME` for each name in `wrt` that has a gradient.

    Each floating output y is seeded with cos(y) + 2, so that no two seeds are alike.
    """
    manager = prepare(model, mesh)
    program, graph = manager.context.program, manager.graph
    b = Builder(program, graph)
    seeds = {y: b.Add(b.Cos(y), b.number(2, y)) for y in graph.outputs if is_floating(y)}
    named = {value.name: value for value in graph.inputs} | dict(graph.initializers)
    gradients = differentiate(program, seeds, [named[name] for name in wrt])
    for value, gradient in gradients.of.items():
        dtype = value.dtype if is_floating(value) else ir.DataType.FLOAT
        assert (gradient.dtype, shape_of(gradient)) == (dtype, shape_of(value)), value.name
    for name in wrt:
        if gradient := gradients.of.get(named[name]):
            gradient.name, gradient.shape = f"d_{name}", named[name].shape
            graph.outputs.append(gradient)
    manager.run()
    WidenVectors(manager.context, Layouts(manager.context.plan.mesh)).run()
    del program.model.opset_imports["ai.graphshard"]
    return publish(program, [])


def torch_gradients(function, feed, wrt):
    """What `with_gradients` computes, by torch in float64. `function` takes the feed in order."""
    tensors = {name: torch.tensor(array) for name, array in feed.items()}
    tensors = {name: t.double() if t.is_floating_point() else t for name, t in tensors.items()}
    leaves = [tensors[name].requires_grad_() for name in wrt]
    results = function(*tensors.values())
    results = list(results) if isinstance(results, tuple | list) else [results]
    loss = sum((y.sin() + 2 * y).sum() for y in results)
    found = torch.autograd.grad(loss, leaves, allow_unused=True)
    return {
        f"d_{name}": gradient.numpy().astype(feed[name].dtype)
        for name, gradient in zip(wrt, found, strict=True)
        if gradient is not None
    }


def check_gradients(
    inputs, body, function, *, sizes=None, feed=None, opset=20, outputs="y", wrt=None
):
    """Require torch's gradients of `(inputs) => (outputs) { body }`, at each of `sizes`."""
    typed = outputs if " " in outputs else ", ".join(f"float[] {y}" for y in outputs.split(","))
    text = f"model ({inputs}) => ({typed}) {{ {body} }}"
    cases = sizes if isinstance(sizes, list) else [sizes or {"n": 3, "m": 5, "k": 4}]
    for case in cases:
        model, arrays = make_model(text, feed=feed, sizes=case, opset=opset)
        arrays = {value.name: arrays[value.name] for value in model.graph.input}
        names = wrt or [name for name, a in arrays.items() if np.issubdtype(a.dtype, np.floating)]
        differentiated = with_gradients(model, names)
        assert {node.domain for node in differentiated.graph.node} <= {
            onnx.defs.ONNX_DOMAIN,
            *(node.domain for node in model.graph.node),
        }
        expected = torch_gradients(function, arrays, names)
        for optimize in True, False:
            found = run_stock(differentiated, arrays, optimize)
            assert_same({n: array for n, array in found.items() if n.startswith("d_")}, expected)
