"""Writing a sharded model, so that an earlier one stays whole until the new one is."""

import hashlib
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.files import atomic_together, writing
from graphshard.format.manifest import Manifest, Weight
from graphshard.format.sharded import ShardedModel
from graphshard.format.weights import DIGEST_LENGTH, StoredShard, WeightFile, weight_files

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
    files, earlier = weight_files(manifest), _weight_paths_of(path)
    targets = [*(path.with_name(file.name) for file in files), path]
    with atomic_together(targets) as (*scratches, new_model):
        checksums = _write_shards(dict(zip(scratches, files, strict=True)), read, on_written)
        digest = hashlib.sha256(model.SerializeToString(deterministic=True))
        digest.update(f"{manifest.to_json()}{checksums}".encode())
        manifest.digest = digest.hexdigest()[:DIGEST_LENGTH]
        model.metadata_props.add(key=ops.MANIFEST, value=manifest.to_json())
        new_model.write_bytes(model.SerializeToString(deterministic=True))
        for at, file in enumerate(weight_files(manifest)):
            _write_at(scratches[at], 0, file.header)
            targets[at] = path.with_name(file.name)
    with writing(path):
        for stale in earlier - set(targets):
            stale.unlink(missing_ok=True)
    return manifest


def _write_shards(
    files: Mapping[Path, WeightFile], read: ShardReader, on_written: Callable[[int], None]
) -> list[int]:
    """Go weight by weight, so that each is read once. Returns each shard's checksum."""
    writers: defaultdict[str, list[_ShardWriter]] = defaultdict(list)
    for path, file in files.items():
        path.touch()
        for shard in file.shards:
            writers[shard.weight.name].append(_ShardWriter(path, shard, file.rank))
    for of_one_weight in writers.values():
        # The ranks take turns, since their next pieces mostly come from the same rows.
        turns = deque((w, iter(read(w.shard.weight, w.rank))) for w in of_one_weight)
        while turns:
            writer, pieces = turn = turns.popleft()
            if (piece := next(pieces, None)) is not None:
                on_written(writer.write(piece))
                turns.append(turn)
    return [writer.checksum for each in writers.values() for writer in each]


@dataclass
class _ShardWriter:
    path: Path
    shard: StoredShard
    rank: int
    written: int = 0
    checksum: int = 0

    def write(self, piece: bytes | memoryview) -> int:
        count = _write_at(self.path, self.shard.offset + self.written, piece)
        self.written += count
        self.checksum = zlib.crc32(piece, self.checksum)
        return count


def _write_at(path: Path, offset: int, content: bytes | memoryview) -> int:
    """There may be more files than a process can hold open."""
    with path.open("r+b") as stream:
        stream.seek(offset)
        return stream.write(content)


def _weight_paths_of(path: Path) -> set[Path]:
    """The weight files of the model now at `path`, unless it is a copy that shares another's."""
    try:
        manifest = ShardedModel.load(path).manifest
    except InputError:
        return set()
    files = weight_files(manifest) if manifest.stem == path.name else []
    return {path.with_name(file.name) for file in files}
