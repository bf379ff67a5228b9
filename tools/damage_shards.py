"""Measures the share of wrongly written shards that `verify` catches.

    python -m tools.damage_shards MODEL.onnx... [--mesh tp=2] [--sample 30] [--shards N]

Each shard in turn is written as zeros, by graphshard's own writer, so its checksum is valid.
"""

import argparse
import random
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

import graphshard
from graphshard.format import ops
from graphshard.format.external import read_external
from graphshard.format.files import read_model
from graphshard.format.manifest import Weight
from graphshard.format.save import save_sharded
from graphshard.format.sharded import ShardedModel
from graphshard.format.weights import StoredShard
from graphshard.report.compare import Tolerance
from graphshard.report.stored import compare_weights


@dataclass(frozen=True)
class Tally:
    caught: dict[str, bool]  # for each shard
    caught_by_outputs: dict[str, bool]  # for each of the sample


def content(model: ShardedModel, shard: StoredShard) -> bytes:
    return (
        b"".join(read_external(shard.as_external_tensor(), model.path.parent))
        if shard.length
        else b""
    )


def write_damaged(model: ShardedModel, victim: StoredShard, path: Path) -> None:
    ranks = range(model.manifest.mesh.size)
    shards = {(shard.weight.name, rank): shard for rank in ranks for shard in model.shards(rank)}

    def read(weight: Weight, rank: int) -> list[bytes]:
        shard = shards[weight.name, rank]
        return [bytes(shard.length) if shard == victim else content(model, shard)]

    proto = ops.copy(model.proto)
    proto.metadata_props.remove(next(e for e in proto.metadata_props if e.key == ops.MANIFEST))
    save_sharded(path, proto, replace(model.manifest), read)


def measure(source: Path, mesh: str, folder: Path, sample: int, most: int | None = None) -> Tally:
    """Shards that are zeros already are left out."""
    model = ShardedModel.load(graphshard.rewrite(source, folder / "right.onnx", mesh=mesh).path)
    if not (result := graphshard.verify(source, model.path, threads=1)):
        raise SystemExit(f"a false alarm for {source}:\n{result}")
    stored = (shard for rank in range(model.manifest.mesh.size) for shard in model.shards(rank))
    shards = [shard for shard in dict.fromkeys(stored) if any(content(model, shard))]
    random.Random(0).shuffle(shards)
    graph, damaged, tally = read_model(source).graph, folder / "damaged.onnx", Tally({}, {})
    for at, shard in enumerate(shards[:most]):
        name = shard.weight.name
        label = f"{name} in {shard.file}"
        write_damaged(model, shard, damaged)
        # `verify` fails whenever this step of it does, which spares starting the ranks.
        alone = onnx.GraphProto(initializer=[t for t in graph.initializer if t.name == name])
        weights = compare_weights(alone, source.parent, ShardedModel.load(damaged), Tolerance(0))
        if at >= sample and any(weight.problem for weight in weights):
            tally.caught[label] = True
            continue
        result = graphshard.verify(source, damaged, threads=1)
        tally.caught[label] = not result
        if at < sample:
            tally.caught_by_outputs[label] = any(output.problem for output in result.outputs)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--mesh", default="tp=2")
    parser.add_argument("--sample", type=int, default=30, help="shards to try on outputs alone")
    parser.add_argument("--shards", type=int, help="try only so many, chosen at random")
    arguments = parser.parse_args()
    for source in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            tally = measure(
                source, arguments.mesh, Path(folder), arguments.sample, arguments.shards
            )
        for what, found in ("caught", tally.caught), ("by outputs alone", tally.caught_by_outputs):
            print(f"{source}: {what}: {sum(found.values())} of {len(found)}", flush=True)
            for label in (label for label, caught in found.items() if not caught):
                print(f"  missed {label}", flush=True)


if __name__ == "__main__":
    main()
