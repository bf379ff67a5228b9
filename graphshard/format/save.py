"""Writing a sharded model, so that an earlier one stays whole until the new one is."""

import hashlib
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import onnx

from graphshard.format import ops
from graphshard.format.files import atomic, scratch_beside, writing
from graphshard.format.manifest import Manifest, Weight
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
    with writing(path), ExitStack() as cleanup:
        scratches = [scratch_beside(path) for _ in weight_files(manifest)]
        for scratch in scratches:
            cleanup.callback(scratch.unlink, missing_ok=True)
        checksums = _write_shards(manifest, scratches, read, on_written)
        digest = hashlib.sha256(model.SerializeToString(deterministic=True))
        digest.update(f"{manifest.to_json()}{checksums}".encode())
        manifest.digest = digest.hexdigest()[:DIGEST_LENGTH]
        model.metadata_props.add(key=ops.MANIFEST, value=manifest.to_json())

        files = weight_files(manifest)
        with ExitStack() as undo, atomic(path) as new_model:
            new_model.write_bytes(model.SerializeToString(deterministic=True))
            for file, scratch in zip(files, scratches, strict=True):
                with scratch.open("r+b") as stream:
                    stream.write(file.header)
                target = path.with_name(file.name)
                if not target.exists():
                    undo.callback(target.unlink, missing_ok=True)
                scratch.replace(target)
            undo.pop_all()
        _remove_stale_files(path, {file.name for file in files})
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


def _remove_stale_files(path: Path, current: set[str]) -> None:
    ours = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{{DIGEST_LENGTH}}}\..+\.safetensors")
    for other in path.parent.iterdir():
        if ours.fullmatch(other.name) and other.name not in current:
            other.unlink(missing_ok=True)
