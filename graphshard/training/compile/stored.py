"""Reading a model's weight without ever holding all of it."""

import zlib
from collections.abc import Iterator

import onnx_ir as ir

from graphshard.graph.stored import FileTensor
from graphshard.runtime.values import Array
from graphshard.training.worker.windows import pieces_of


def read_pieces(tensor: ir.TensorProtocol) -> Iterator[Array]:
    if isinstance(tensor, FileTensor):
        return (tensor.run(piece.start, piece.stop) for piece in pieces_of(tensor.size))
    return map(tensor.numpy().reshape(-1).__getitem__, pieces_of(tensor.size))


def read_bytes(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    """As ONNX stores them, with narrow types packed."""
    return (ir.Tensor(piece, tensor.dtype).tobytes() for piece in read_pieces(tensor))


def checksum(tensor: ir.TensorProtocol) -> int:
    crc = 0
    for piece in read_bytes(tensor):
        crc = zlib.crc32(piece, crc)
    return crc
