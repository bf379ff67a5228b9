"""A tensor's contents as short text: its elements if they are few, else a digest."""

import hashlib
import math
from collections import defaultdict
from pathlib import Path

from onnx import TensorProto, numpy_helper

from graphshard.format.external import read_external
from graphshard.format.sharded import ShardedModel
from graphshard.format.weights import weight_files

MAX_SHOWN = 12
_DIGEST_LENGTH = 12


def type_name(dtype: int) -> str:
    return TensorProto.DataType.Name(dtype).lower()


def tensor_type(tensor: TensorProto) -> str:
    return f"{type_name(tensor.data_type)}[{', '.join(map(str, tensor.dims))}]"


def contents(tensor: TensorProto, folder: Path) -> str:
    """The same text for the same elements, however they are stored."""
    external = tensor.data_location == TensorProto.EXTERNAL
    if math.prod(tensor.dims) <= MAX_SHOWN:
        if external:
            data = b"".join(read_external(tensor, folder))
            tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
        spell = repr if tensor.data_type == TensorProto.STRING else str
        return f"{{{', '.join(map(spell, numpy_helper.to_array(tensor).flat))}}}"
    digest = hashlib.sha256()
    if external:
        for piece in read_external(tensor, folder):
            digest.update(piece)
    elif tensor.data_type == TensorProto.STRING:
        digest.update(repr(list(tensor.string_data)).encode())
    else:
        stored = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        digest.update(stored)
    return f"sha256:{digest.hexdigest()[:_DIGEST_LENGTH]}"


def sharded_contents(model: ShardedModel) -> dict[str, str]:
    """A digest of all the shards of each weight."""
    folder = model.path.parent
    shards = defaultdict(list)
    for rank in range(model.manifest.mesh.size):
        model.shards(rank)  # checks the files
    for file in weight_files(model.manifest):
        for shard in file.shards:
            shards[shard.weight.name].append(contents(shard.as_external_tensor(), folder))
    return {
        name: f"sha256:{hashlib.sha256(repr(texts).encode()).hexdigest()[:_DIGEST_LENGTH]}"
        for name, texts in shards.items()
    }
