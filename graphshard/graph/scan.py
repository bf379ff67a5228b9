"""Scan as a Loop, so that specs, collectives and the runtime need to know only one of them."""

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.builder import Builder
from graphshard.graph.facts import shape_of
from graphshard.graph.op import Op
from graphshard.graph.program import Program, replace_value

_OUTPUT_FORM = "scan output axes and directions"


def scan_to_loop(program: Program, node: ir.Node) -> None:
    """The body looks up its slices. Results are stacked along the first dimension, in order."""
    op = Op(node)
    body: ir.Graph = op.attribute("body")
    count = op.attribute("num_scan_inputs")
    states, scanned = node.inputs[:-count], node.inputs[-count:]
    axes = op.attribute("scan_input_axes") or [0] * count
    backwards = op.attribute("scan_input_directions") or [0] * count
    stacked = len(node.outputs) - len(states)
    node.meta[_OUTPUT_FORM] = (
        op.attribute("scan_output_axes") or [0] * stacked,
        op.attribute("scan_output_directions") or [0] * stacked,
    )
    before = Builder(program, node)
    trips = before.Gather(before.Shape(scanned[0]), axes[0])

    step = ir.val(program.name("step"), ir.DataType.INT64, [])
    going = ir.val(program.name("going"), ir.DataType.BOOL, [])
    slices = [body.inputs.pop() for _ in range(count)][::-1]
    body.inputs.insert(0, going)
    body.inputs.insert(0, step)
    inside = Builder(program, body[0])
    body.outputs.insert(0, inside.node("Identity", [going], like=[(going.dtype, ())])[0])
    for old, source, axis, reverse in zip(slices, scanned, axes, backwards, strict=True):
        index = inside.node("Sub", [-1, step], like=[(step.dtype, ())])[0] if reverse else step
        (new,) = inside.node("Gather", [source, index], {"axis": axis}, like=[(old.dtype, None)])
        replace_value(old, new)

    node.op_type = "Loop"
    node.attributes.clear()
    node.attributes.add(ir.AttrGraph("body", body))
    node.resize_inputs(len(states) + 2)
    for at, value in enumerate([trips, before.Equal(0, 0), *states]):
        node.replace_input_with(at, value)


def arrange_scan_outputs(program: Program, loop: ir.Node) -> None:
    """Give the Loop's stacked results the order and the axis that the Scan had."""
    axes, backwards = loop.meta.pop(_OUTPUT_FORM)
    for value, axis, reverse in zip(loop.outputs[::-1], axes[::-1], backwards[::-1], strict=False):
        if not axis and not reverse:
            continue
        if (shape := shape_of(value)) is None:
            raise InputError(f"the rank of {value.name!r} is unknown: declare its shape")
        (marker,) = Builder(program, loop).node("Identity", [None], like=[(value.dtype, None)])
        replace_value(value, marker)
        value.shape = None
        end = marker.producer()
        assert end is not None and loop.graph is not None
        loop.graph.remove(end)
        loop.append(end)
        b = Builder(program, end)
        order = list(range(1, len(shape)))
        order.insert(axis % len(shape), 0)
        flipped = b.Slice(value, [-1], [-(2**63)], [0], [-1]) if reverse else value
        end.replace_input_with(0, b.Transpose(flipped, perm=order))
