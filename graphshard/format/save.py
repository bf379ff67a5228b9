"""Writing a sharded model, so that an earlier one stays whole until the new one is."""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import onnx

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.files import atomic_together, writing
from graphshard.format.manifest import Manifest, Weight
from graphshard.format.sharded import ShardedModel
from graphshard.format.weights import DIGEST_LENGTH, weight_files

# The bytes of a weight's shard on a rank, in pieces.
ShardReader = Callable[[Weight, int], Iterable[bytes | memoryview]]


def save_sharded(
    path: Path,
    model: onnx.ModelProto,
    manifest: Manifest,
    read: ShardReader,
    on_written: Callable[[int], None] = lambda count: None,
) -> Manifest:
    """Write `model` and its weight files. Returns the manifest as stored."""
    manifest = replace(manifest, stem=path.name, digest="0" * DIGEST_LENGTH)
    earlier = _weight_paths_of(path)
    targets = [*_weight_paths(path, manifest), path]
    with atomic_together(targets) as (*scratches, new_model):
        checksums = _write_shards(manifest, scratches, read, on_written)
        digest = hashlib.sha256(model.SerializeToString(deterministic=True))
        digest.update(f"{manifest.to_json()}{checksums}".encode())
        manifest.digest = digest.hexdigest()[:DIGEST_LENGTH]
        model.metadata_props.add(key=ops.MANIFEST, value=manifest.to_json())
        new_model.write_bytes(model.SerializeToString(deterministic=True))
        for at, file in enumerate(weight_files(manifest)):
            with scratches[at].open("r+b") as stream:
                stream.write(file.header)
            targets[at] = path.with_name(file.name)
    with writing(path):
        for stale in earlier - set(targets):
            stale.unlink(missing_ok=True)
    return manifest


def _write_shards(
    manifest: Manifest, paths: list[Path], read: ShardReader, on_written: Callable[[int], None]
) -> list[int]:
    """Go weight by weight, so that each is read once. Returns each shard's checksum."""
    places = defaultdict(list)
    for file, path in zip(weight_files(manifest), paths, strict=True):
        path.write_bytes(file.header)
        for shard in file.shards:
            places[shard.weight.name].append((path, file.rank, shard.offset))
    checksums = []
    for weight in manifest.weights:
        for path, rank, offset in places[weight.name]:
            checksum = 0
            with path.open("r+b") as stream:
                stream.seek(offset)
                for piece in read(weight, rank):
                    on_written(stream.write(piece))
                    checksum = zlib.crc32(piece, checksum)
            checksums.append(checksum)
    return checksums


def _weight_paths(path: Path, manifest: Manifest) -> list[Path]:
    return [path.with_name(file.name) for file in weight_files(manifest)]


def _weight_paths_of(path: Path) -> set[Path]:
    """The weight files of the model now at `path`, unless it is a copy that shares another's."""
    try:
        manifest = ShardedModel.load(path).manifest
    except InputError:
        return set()
    return set(_weight_paths(path, manifest)) if manifest.stem == path.name else set()
