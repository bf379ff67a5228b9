"""Writing a sharded model, so that an earlier one stays whole until the new one is."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import onnx
import xxhash

from graphshard.errors import InputError
from graphshard.format.digest import sign
from graphshard.format.files import atomic_together, follow_link
from graphshard.format.manifest import Manifest, Weight
from graphshard.format.sharded import ShardedModel
from graphshard.format.weights import UNSIGNED, WeightFile, weight_files
from graphshard.garbage import paused_collection

# The bytes of a weight's shard on a rank, in pieces.
ShardReader = Callable[[Weight, int], Iterable[bytes | memoryview]]
_Target = tuple[Path, WeightFile]
_OPEN_FILES = 128


@paused_collection()
def save_sharded(
    path: Path,
    model: onnx.ModelProto,
    manifest: Manifest,
    read: ShardReader,
    on_written: Callable[[int], None] = lambda count: None,
) -> Manifest:
    """Write `model` and its weight files. Returns the manifest as stored."""
    path = follow_link(path)
    manifest = replace(manifest, stem=path.name, digest=UNSIGNED, checksums={})
    files, earlier = weight_files(manifest), _weight_paths_of(path)
    targets = [*(path.with_name(file.name) for file in files), path]
    with atomic_together(targets, earlier) as (*scratches, new_model):
        for batch in _batches(zip(scratches, files, strict=True)):
            manifest.checksums |= _write_files(dict(batch), read, on_written)
        new_model.write_bytes(sign(model, manifest))
        for at, file in enumerate(files):
            name, header = file.signed(manifest.digest)
            with scratches[at].open("r+b") as stream:
                stream.write(header)
            targets[at] = path.with_name(name)
    return manifest


def _batches(files: Iterable[_Target]) -> Iterator[list[_Target]]:
    """Files that hold shards of the same weights, as many as may be open at once."""
    for _, group in itertools.groupby(files, lambda target: target[1].shards[0].weight.name):
        while batch := list(itertools.islice(group, _OPEN_FILES)):
            yield batch


def _write_files(
    files: Mapping[Path, WeightFile], read: ShardReader, on_written: Callable[[int], None]
) -> dict[str, str]:
    """Go weight by weight, so that each is read once. Returns the checksums by share."""
    checksums = [xxhash.xxh3_64() for _ in files]
    with ExitStack() as stack:
        streams = [stack.enter_context(path.open("wb")) for path in files]
        for stream, file in zip(streams, files.values(), strict=True):
            stream.write(file.header)
        for shard in next(iter(files.values())).shards:
            # The ranks take turns, since their next pieces mostly come from the same rows.
            turns = deque(enumerate(iter(read(shard.weight, f.rank)) for f in files.values()))
            while turns:
                at, pieces = turn = turns.popleft()
                if (piece := next(pieces, None)) is not None:
                    on_written(streams[at].write(piece))
                    checksums[at].update(piece)
                    turns.append(turn)
    return {f.share: each.hexdigest() for f, each in zip(files.values(), checksums, strict=True)}


def _weight_paths_of(path: Path) -> set[Path]:
    """The weight files of the model now at `path`, unless it is a copy that shares another's."""
    if not path.is_file():
        return set()
    try:
        manifest = ShardedModel.load(path).manifest
    except InputError:
        return set()
    files = weight_files(manifest) if manifest.stem == path.name else []
    return {path.with_name(file.name) for file in files}
