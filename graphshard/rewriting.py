"""`rewrite`: from a model and a plan to a sharded model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format.files import PathLike, atomic, check_output, writing
from graphshard.format.manifest import Manifest
from graphshard.format.save import save_sharded
from graphshard.format.weights import weight_files
from graphshard.graph.load import load_model
from graphshard.graph.program import Program
from graphshard.graph.stored import shard_reader
from graphshard.input_sizes import Inputs, input_lengths
from graphshard.passes.finish import finish
from graphshard.passes.job import Job, Pass
from graphshard.passes.pipeline import PASSES, snapshot
from graphshard.plan.annotations import annotated_plan
from graphshard.plan.syntax import Plan, read_cp_attention, read_plan
from graphshard.rules.custom import load_rules
from graphshard.sharding import Mesh

DEFAULT_MESH = "tp=2"
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Rewrite:
    """What `rewrite` wrote, and what the user should hear of."""

    path: Path
    manifest: Manifest
    warnings: list[str]


def rewrite(
    source: PathLike,
    output: PathLike,
    *,
    mesh: str | Mapping[str, int] | None = None,
    shard: Mapping[str, str] | Iterable[str] | None = None,
    plan: PathLike | None = None,
    strict: bool = False,
    cp_attention: str | None = None,
    rules: PathLike | None = None,
    dims: Mapping[str, int] | None = None,
    inputs: Inputs | None = None,
    dump: PathLike | None = None,
    progress: Progress | None = None,
) -> Rewrite:
    """Shard the model at `source` and write it to `output`, with its weight files beside it.

    `mesh`, `shard` and the file `plan` make up the plan (docs/plans.md); with none of them, the
    model's own annotations do. `strict` makes a fallback an error. `rules` is a Python file that
    registers rules. `dims` or `inputs` give typical sizes for comparing costs; the result serves
    any. `dump` is a folder for the graph after each pass. `progress` is called with a label, the
    work done and the total.
    """
    progress = progress or (lambda label, done, total: None)
    check_output(output, source)
    job, sources = load_job(
        source,
        mesh=mesh,
        shard=shard,
        plan=plan,
        cp_attention=cp_attention,
        rules=rules,
        dims=dims,
        inputs=inputs,
    )
    check_output(output, *sources)
    run_passes(job, dump, progress)
    if strict and job.fallbacks:
        first, more = job.fallbacks[0], len(job.fallbacks) - 1
        raise InputError(
            f"--strict allows no fallback, but node {first.node!r} ({first.op}) is one: "
            f"{first.reason}{f'; and {more} more' if more else ''}"
        )
    return Rewrite(Path(output), _save(job, Path(output), progress), job.warnings)


def load_job(
    source: PathLike,
    *,
    mesh: str | Mapping[str, int] | None = None,
    shard: Mapping[str, str] | Iterable[str] | None = None,
    plan: PathLike | None = None,
    cp_attention: str | None = None,
    rules: PathLike | None = None,
    dims: Mapping[str, int] | None = None,
    inputs: Inputs | None = None,
) -> tuple[Job, list[PathLike]]:
    """A job before any pass, and the files that it reads, which no output may replace."""
    chosen = read_plan(mesh, shard, plan)
    if rules is not None:
        load_rules(rules)
    model, data_files = load_model(source)
    warnings: list[str] = []
    chosen = chosen or annotated_plan(model, warnings.append)
    if chosen is None:
        warnings.append(f"no plan given: using {DEFAULT_MESH}")
        chosen = Plan(Mesh(DEFAULT_MESH))
    chosen = replace(
        chosen,
        cp_attention=read_cp_attention(cp_attention or chosen.cp_attention),
        input_sizes=input_lengths(_dimension_names(model.graph), {}, dims, inputs),
    )
    files = source, *data_files, plan, rules, None if isinstance(inputs, Mapping) else inputs
    return Job(Program(model), chosen, warnings=warnings), list(filter(None, files))


def _dimension_names(graph: ir.Graph) -> dict[str, list[str]]:
    return {
        value.name or "": ["" if isinstance(d, int) else d.value or "" for d in value.shape or ()]
        for value in graph.inputs
    }


def run_passes_before(job: Job, stop: type[Pass], start: type[Pass] = PASSES[0]) -> None:
    for make in PASSES[PASSES.index(start) : PASSES.index(stop)]:
        make(job)(job.program.model)


def run_passes(job: Job, dump: PathLike | None = None, progress: Progress | None = None) -> None:
    def write(number: int, name: str) -> None:
        if dump is not None:
            with writing(dump):
                Path(dump).mkdir(parents=True, exist_ok=True)
            with atomic(Path(dump, f"{number:02}_{name}.onnx")) as file:
                file.write_bytes(snapshot(job).SerializeToString())

    write(0, "load")
    for number, make in enumerate(PASSES, start=1):
        if progress:
            progress(make.name, number - 1, len(PASSES))
        make(job)(job.program.model)
        write(number, make.name)


def _save(job: Job, path: Path, progress: Progress) -> Manifest:
    proto, manifest = finish(job)
    total = sum(shard.length for file in weight_files(manifest) for shard in file.shards)
    done = 0

    def on_written(count: int) -> None:
        nonlocal done
        done += count
        progress("write weights", done, total)

    return save_sharded(path, proto, manifest, shard_reader(job.program.graph), on_written)
