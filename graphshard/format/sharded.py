"""Opening a sharded model."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import onnx

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.digest import check_digest, check_version_1
from graphshard.format.files import PathLike, parse_model, read_content
from graphshard.format.manifest import Manifest
from graphshard.format.stages import stage_count, stages_of
from graphshard.format.weights import StoredShard, bits, weight_files
from graphshard.sharding.size import is_static


@dataclass(frozen=True)
class ShardedModel:
    path: Path
    proto: onnx.ModelProto
    manifest: Manifest
    _checked: set[str] = field(default_factory=set, compare=False, repr=False)

    @classmethod
    def load(cls, path: PathLike) -> ShardedModel:
        """Read and check the graph. Reads no weight file."""
        proto = parse_model(content := read_content(path), path)
        if (text := ops.metadata(proto).get(ops.MANIFEST)) is None:
            raise InputError(f"{path} is not a sharded model: make one with `graphshard rewrite`")
        try:
            manifest = Manifest.from_json(text)
            _check_file_names(manifest)
            _check_agreement(manifest, proto.graph)
            _check_locations(proto.graph)
            if manifest.version > 1:
                check_digest(content, manifest)
        except InputError as error:
            raise InputError(f"cannot load {path}: {error}") from None
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} has a damaged manifest ({error!r}): rewrite again") from None
        return cls(_beside_weights(Path(path).absolute(), manifest), proto, manifest)

    @property
    def files(self) -> list[Path]:
        """The graph's file, and every rank's weight files."""
        return [self.path, *(self.path.with_name(f.name) for f in weight_files(self.manifest))]

    def shards(self, rank: int) -> list[StoredShard]:
        """Where the weights of `rank` lie in the model's folder, after checking their files."""
        files = weight_files(self.manifest, rank)
        for file in files:
            if file.name not in self._checked:
                file.check(self.path.parent)
                self._checked.add(file.name)
        if self.manifest.version == 1 and rank == 0:
            check_version_1(self.path, self.proto, self.manifest)
        return [shard for file in files for shard in file.shards]


def _beside_weights(path: Path, manifest: Manifest) -> Path:
    """A link's weight files lie beside its target or, as in a Hugging Face cache, beside itself."""
    if not path.is_symlink() or any(
        path.with_name(file.name).exists() for file in weight_files(manifest)
    ):
        return path
    return path.resolve()


def _check_file_names(manifest: Manifest) -> None:
    name = f"{manifest.stem}.{manifest.digest}"
    if Path(name).name != name:
        raise InputError(f"its weight files, {name}.*, lie outside its folder")


def _check_agreement(manifest: Manifest, graph: onnx.GraphProto) -> None:
    inputs = {entry.name for entry in manifest.inputs} | {each.name for each in manifest.weights}
    inputs.update(name for name, _ in manifest.symbols.values())
    unknown = inputs - {value.name for value in graph.input}
    unknown |= {entry.name for entry in manifest.outputs} - {value.name for value in graph.output}
    if unknown:
        raise ValueError(f"the graph has no input or output {min(unknown)}")
    for weight in manifest.weights:
        if not (bits(weight.dtype) and is_static(weight.spec.shape)):
            raise ValueError(f"the weight {weight.name} has no fixed shape")
    stages = {*(weight.stages for weight in manifest.weights), *map(stages_of, graph.node)}
    if stray := set().union(*stages) - set(range(stage_count(manifest.mesh))):
        raise ValueError(f"the mesh has no stage {min(stray)}")


def _check_locations(graph: onnx.GraphProto) -> None:
    for value in ops.values(graph):
        location = ops.metadata(value).get(ops.LOCATION, ops.HOST)
        if location not in ops.LOCATIONS:
            raise InputError(
                f"it places {value.name!r} at {location!r}, but host memory has device 0 on "
                f"every rank, and accelerator memory the rank's local device ({ops.DEVICE})"
            )
