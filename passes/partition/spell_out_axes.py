"""Give each Pad and Resize a number for every dimension, in place of a list of axes.

    t = Transpose (x)                          t = Transpose (x)
    y = Pad (t, [1, 2], _, [1])          →     y = Pad (t, [0, 1, 0, 2])

onnxruntime moves a Transpose past these ops by reordering their numbers, and overlooks the axes.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import all_nodes, constant_of
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.shapes.geometry import named_dims
from graphshard.passes.context import GraphState, Pass

_ROI, _SCALES, _SIZES = 1, 2, 3


class SpellOutAxes(Pass):
    name = "spell_out_axes"
    requires = GraphState.LOCAL

    def run(self) -> None:
        for node in list(all_nodes(self.graph)):
            if spell_out := _OPS.get(op_name(node)):
                with suppress(NoRule):
                    spell_out(Builder(self.program, node), Op(node))
        self.program.remove_unused()


def _pad(b: Builder, op: Op) -> None:
    if (axes := op.axes(3)) is not None:
        _spread(b, op, 1, axes, b.value([0] * 2 * op.rank()), runs=2)
        op.node.resize_inputs(3 if op.has(2) else 2)


def _resize(b: Builder, op: Op) -> None:
    if not op.attribute("axes") or op.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        return  # another policy would scale every dimension that is named
    axes, rank = named_dims(op), op.rank()
    if op.has(_SIZES) and op.shape(_SIZES) != (0,):
        _spread(b, op, _SIZES, axes, b.Shape(op.input()))
    else:
        _spread(b, op, _SCALES, axes, b.value(np.ones(rank, np.float32)))
    if op.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        everything = np.repeat([0, 1], rank).astype(op.dtype(_ROI).numpy())
        _spread(b, op, _ROI, axes, b.value(everything), runs=2)
    else:
        op.node.replace_input_with(_ROI, None)
    del op.node.attributes["axes"]


def _spread(
    b: Builder, op: Op, at: int, axes: Sequence[int], others: ir.Value, runs: int = 1
) -> None:
    """Input `at` has `runs` numbers for each of `axes`. Fill it up with those of `others`."""
    places = [run * op.rank() + axis for run in range(runs) for axis in axes]
    given, filled = constant_of(op.input(at)), constant_of(others)
    if given is not None and filled is not None:
        filled[places] = given
        whole = b.value(filled)
    else:
        whole = b.ScatterElements(others, places, op.input(at))
    op.node.replace_input_with(at, whole)


_OPS = {"Pad": _pad, "Resize": _resize}
