"""What a sharded model says about itself, as JSON in its metadata."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec

from graphshard.errors import InputError
from graphshard.format.stages import Stages
from graphshard.sharding import Mesh, ShardingSpec, Split
from graphshard.sharding.size import Size, parse

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Weight:
    """A graph input that each rank reads from its weight files."""

    name: str
    dtype: int
    spec: ShardingSpec
    stages: Stages = ()  # the pipeline stages that hold it, unless all do
    overridable: bool = False  # the original has it as an input with a default, so it may be fed


@dataclass(frozen=True)
class Boundary:
    """One of the model's own inputs or outputs. The graph takes and gives it whole.

    Where the graph works on it in shards, `shard` names the value that holds one: the result of
    an input's Scatter, or the operand of an output's gather. `spec` is that value's, and for an
    output `shape` names a value that holds the whole shape.
    """

    name: str
    spec: ShardingSpec | None = None
    shard: str | None = None
    shape: str | None = None


@dataclass(frozen=True)
class FrozenInput:
    """An input of the original whose default has become a constant."""

    name: str
    dtype: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Fallback:
    """A node whose inputs were gathered for want of a rule."""

    node: str
    op: str
    reason: str


@dataclass
class Manifest:
    mesh: Mesh
    inputs: list[Boundary] = field(default_factory=list)
    outputs: list[Boundary] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    # The input and dimension that give each symbol its value.
    symbols: dict[str, tuple[str, int]] = field(default_factory=dict)
    # The unsharded model's totals.
    weight_bytes: int = 0
    flops: Size = 0
    # The symbol along which a pipeline may cut its inputs into micro-batches.
    batch: str | None = None
    # The weight files are named "<stem>.<digest>.<share>.safetensors".
    stem: str = ""
    digest: str = ""
    # Of each weight file's data, by its share. Version 1 has none.
    checksums: dict[str, str] = field(default_factory=dict)
    frozen: list[FrozenInput] = field(default_factory=list)
    version: int = FORMAT_VERSION

    def to_json(self) -> str:
        def entry(item: Weight | Boundary) -> dict[str, Any]:
            return vars(item) | {"spec": spec_to_json(item.spec) if item.spec else None}

        document = vars(self) | {
            "mesh": dict(self.mesh),
            "inputs": list(map(entry, self.inputs)),
            "outputs": list(map(entry, self.outputs)),
            "weights": list(map(entry, self.weights)),
            "fallbacks": list(map(asdict, self.fallbacks)),
            "frozen": list(map(asdict, self.frozen)),
            "flops": str(self.flops),
        }
        return json.dumps({"version": self.version} | document, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> Manifest:
        """Raises InputError for another version; KeyError, TypeError or ValueError if damaged."""
        document = json.loads(text)
        if (version := document["version"]) not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"it has format version {version}, and this graphshard reads up to version "
                f"{FORMAT_VERSION}: upgrade graphshard"
            )
        mesh = Mesh(document["mesh"])

        def fields(entry: dict[str, Any]) -> dict[str, Any]:
            stages = {"stages": tuple(entry["stages"])} if "stages" in entry else {}
            return entry | stages | {"spec": entry["spec"] and spec_from_json(entry["spec"], mesh)}

        document |= {
            "mesh": mesh,
            "inputs": [Boundary(**fields(entry)) for entry in document["inputs"]],
            "outputs": [Boundary(**fields(entry)) for entry in document["outputs"]],
            "weights": [Weight(**fields(entry)) for entry in document["weights"]],
            "fallbacks": msgspec.convert(document["fallbacks"], list[Fallback]),
            "frozen": msgspec.convert(document.get("frozen", []), list[FrozenInput]),
            "symbols": {name: tuple(place) for name, place in document["symbols"].items()},
            "flops": parse(document["flops"]),
            "checksums": dict(document["checksums"]) if version > 1 else {},
        }
        return cls(**document)


def spec_to_json(spec: ShardingSpec) -> dict[str, Any]:
    def write(size: Size) -> int | str:
        return size if isinstance(size, int) else str(size)

    document: dict[str, Any] = {
        "shape": list(map(write, spec.shape)),
        "splits": [
            [axis, dim, write(outer), write(units), list(within)]
            for axis, dim, outer, units, within in spec.ordered_splits
        ],
    }
    if spec.partial:
        document |= {"partial": sorted(spec.partial), "reduction": spec.reduction}
    return document


def spec_from_json(document: dict[str, Any], mesh: Mesh) -> ShardingSpec:
    splits = [
        Split(mesh.check_axes([axis])[0], dim, parse(str(outer)), parse(str(units)), tuple(within))
        for axis, dim, outer, units, within in document["splits"]
    ]
    spec = ShardingSpec(mesh, tuple(parse(str(size)) for size in document["shape"]))
    if any(not 0 <= split.dim < len(spec.shape) for split in splits):
        raise ValueError(f"a split lies outside the shape in {document}")
    spec = spec.merging(splits)
    if len(spec.splits) != len(splits):
        raise ValueError(f"the splits clash in {document}")
    return spec.as_partial(document.get("partial", ()), document.get("reduction", "sum"))
