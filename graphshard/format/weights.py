"""Which weight file holds which shard, and where in it."""

import hashlib
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import onnx
import xxhash

from graphshard.errors import InputError
from graphshard.format.manifest import Manifest, Weight
from graphshard.format.stages import AXIS, Stages, includes, on_stage, stage_of
from graphshard.sharding import ShardingSpec
from graphshard.sharding.sharing import memoized
from graphshard.sharding.size import static

_TYPES = onnx.TensorProto
SAFETENSORS_TYPES: dict[int, str] = {
    _TYPES.FLOAT: "F32",
    _TYPES.DOUBLE: "F64",
    _TYPES.FLOAT16: "F16",
    _TYPES.BFLOAT16: "BF16",
    _TYPES.BOOL: "BOOL",
    **{getattr(_TYPES, f"INT{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(_TYPES, f"UINT{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
DIGEST_LENGTH = 12
UNSIGNED = "?" * DIGEST_LENGTH  # stands for the digest until the weights are written
_LENGTH_BYTES = 8
_ALIGNMENT = 64
_LISTED_STAGES = 8


@memoized
def bits(dtype: int) -> int:
    name = _TYPES.DataType.Name(dtype)
    return _PACKED_BITS.get(name) or 8 * onnx.helper.tensor_dtype_to_np_dtype(dtype).itemsize


class StoredShard(NamedTuple):
    """One rank's part of a weight: `length` bytes at `offset` in `file`."""

    weight: Weight
    shape: tuple[int, ...]
    file: str
    offset: int
    length: int

    def as_external_tensor(self) -> onnx.TensorProto:
        tensor = onnx.TensorProto(
            name=self.weight.name, data_type=self.weight.dtype, dims=self.shape
        )
        if self.length:
            tensor.data_location = _TYPES.EXTERNAL
            place = {"location": self.file, "offset": self.offset, "length": self.length}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
        return tensor


@dataclass(frozen=True)
class WeightFile:
    """A safetensors file. Its name and every byte's place follow from the manifest."""

    name: str
    share: str
    rank: int  # one of the ranks that read it
    header: bytes
    shards: list[StoredShard]
    checksum: str | None  # of what follows the header

    def signed(self, digest: str) -> tuple[str, bytes]:
        """The name and the header of a file that was laid out before its digest was known."""
        before, _, after = self.name.rpartition(UNSIGNED)
        return before + digest + after, self.header.replace(UNSIGNED.encode(), digest.encode(), 1)

    def check(self, folder: Path) -> None:
        """Refuse a file that is not as it was written. It is read, as mapped pages would stay."""
        with self.opened(folder) as file:
            if self.checksum and checksum_of(file) != self.checksum:
                raise InputError(
                    f"the weight file {folder / self.name} is damaged, as its checksum is wrong: "
                    "copy it again, or rewrite again"
                )

    @contextmanager
    def opened(self, folder: Path) -> Iterator[BufferedReader]:
        """The file after its header, unless it is missing, cut short or from another rewrite."""
        path = folder / self.name
        expected = len(self.header) + sum(shard.length for shard in self.shards)
        try:
            with path.open("rb") as file:
                if not self.header.startswith(file.read(len(self.header))):
                    raise InputError(
                        f"the weight file {path} is damaged or from another rewrite: rewrite again"
                    )
                if (size := path.stat().st_size) != expected:
                    state = "cut short" if size < expected else "too long"
                    raise InputError(
                        f"the weight file {path} is {state}, {size:,} bytes of {expected:,}: "
                        "copy it again"
                    )
                yield file
        except OSError as error:
            raise InputError(
                f"cannot read the weight file {path}: {error.strerror}; keep it beside the model"
            ) from None


def checksum_of(file: BufferedReader) -> str:
    """Of the rest of `file`."""
    return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def weight_files(manifest: Manifest, rank: int | None = None) -> list[WeightFile]:
    """The files that `rank` reads, or all of them."""
    mesh = manifest.mesh
    kinds: defaultdict[tuple[Stages, tuple[str, ...]], list[Weight]] = defaultdict(list)
    for weight in manifest.weights:
        if rank is None or includes(weight.stages, stage_of(mesh, rank)):
            axes = tuple(axis for axis in mesh if axis in weight.spec.axes)
            kinds[weight.stages, axes].append(weight)
    files = []
    for (stages, axes), weights in kinds.items():
        first = on_stage(mesh, 0, min(stages, default=0))
        for reader in mesh.group(first, axes) if rank is None else [rank]:
            coordinates = mesh.coordinates(reader)
            parts = [*_stage_part(stages), *(f"{axis}-{coordinates[axis]}" for axis in axes)]
            files.append(_lay_out(manifest, ".".join(parts) or "all", reader, weights))
    return files


def stored_bytes(manifest: Manifest) -> int:
    """The length of all shards in all files."""
    mesh, kinds = manifest.mesh, Counter((w.spec, w.dtype) for w in manifest.weights)
    return sum(
        count * _shard_size(spec, dtype, rank)[1]
        for (spec, dtype), count in kinds.items()
        for rank in mesh.group(0, sorted(spec.axes))
    )


def _stage_part(stages: Stages) -> list[str]:
    text = "+".join(map(str, stages))
    if len(stages) > _LISTED_STAGES:  # the list would outgrow a file's name
        text = f"{stages[0]}+{len(stages) - 1}more-{zlib.crc32(text.encode()):08x}"
    return [f"{AXIS}-{text}"] if stages else []


def _lay_out(manifest: Manifest, share: str, rank: int, weights: Sequence[Weight]) -> WeightFile:
    name = f"{manifest.stem}.{manifest.digest}.{share}.safetensors"
    table: dict[str, object] = {"__metadata__": {"digest": manifest.digest, "share": share}}
    places = []
    end = 0
    # Wide types first: safetensors allows no padding, and this keeps every element aligned.
    for weight in sorted(weights, key=lambda weight: -bits(weight.dtype)):
        shape, length = _shard_size(weight.spec, weight.dtype, rank)
        known = weight.dtype in SAFETENSORS_TYPES
        table[weight.name] = {
            "dtype": SAFETENSORS_TYPES[weight.dtype] if known else "U8",
            "shape": shape if known else [length],
            "data_offsets": [end, end + length],
        }
        places.append((weight, shape, end, length))
        end += length
    text = json.dumps(table).encode()
    text += b" " * (-(len(text) + _LENGTH_BYTES) % _ALIGNMENT)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    shards = [StoredShard(w, shape, name, len(header) + at, n) for w, shape, at, n in places]
    return WeightFile(name, share, rank, header, shards, manifest.checksums.get(share))


@memoized
def _shard_size(spec: ShardingSpec, dtype: int, rank: int) -> tuple[tuple[int, ...], int]:
    shape = static(spec.local_shape(rank))
    return shape, -(-math.prod(shape) * bits(dtype) // 8)
