"""Finding the height of a convolutional model's images."""

from collections.abc import Iterator
from typing import NamedTuple

from graphshard.analysis.structure import Structure, weight_bytes
from graphshard.graph.op import Op
from graphshard.rules.op_sharding import Kind, OpSharding

_CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv", "ConvTranspose")


class Convolution(NamedTuple):
    sharding: OpSharding
    space: list[int]  # the dimensions that it slides along, and that are longer than 1

    @property
    def height(self) -> int:
        """Rows are the last dimension but one, also in a video. A sound has only its length."""
        return self.space[-2:][0]

    @property
    def is_planar(self) -> bool:
        return len(self.space) > 1


def find_convolutions(structure: Structure) -> Iterator[Convolution]:
    for sharding in structure.op_shardings:
        if sharding.node.op_type in _CONVOLUTIONS and Kind.RESIZED in sharding.kinds:
            shape = sharding.operands[0].shape or ()
            if space := [dim for dim in range(2, len(shape)) if shape[dim] != 1]:
                yield Convolution(sharding, space)


def overlapping_share(structure: Structure, convolutions: list[Convolution]) -> float:
    """The part of the weights in kernels that mix an image's rows, unlike a cut into patches."""
    kernels = set()
    for convolution in (each for each in convolutions if each.is_planar):
        op, height = Op(convolution.sharding.node), convolution.height
        kernel = 3 if op.type == "QLinearConv" else 1
        strides = op.attribute("strides") or [1] * op.rank()
        if op.shape(kernel)[height] not in (1, strides[height - 2]):
            kernels.add(structure.weight_behind.get(op.input(kernel)))
    total = sum(map(weight_bytes, structure.graph.initializers.values()))
    return sum(weight_bytes(kernel) for kernel in kernels if kernel) / (total or 1)
