"""`rewrite`: from a model and a plan to a sharded model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphshard.api.choose_plan import Request
from graphshard.format.files import PathLike, atomic, check_output, writing
from graphshard.format.manifest import Manifest
from graphshard.format.save import save_sharded
from graphshard.format.weights import stored_bytes
from graphshard.graph.stored import check_unchanged, shard_reader
from graphshard.input_sizes import Inputs
from graphshard.passes.context import Job, Pass
from graphshard.passes.finish import finish
from graphshard.passes.pipeline import PASSES, snapshot
from graphshard.planner.candidate import Candidate, Choice
from graphshard.planner.goal import refuse_fallbacks
from graphshard.planner.search import Progress as Progress


@dataclass(frozen=True)
class Rewrite:
    """What `rewrite` wrote, and what the user should hear of."""

    path: Path
    manifest: Manifest
    warnings: list[str]
    sizes: dict[str, int]  # the dynamic sizes that were given, by symbol
    choice: Choice | None = None  # the planner's, if it was called for

    @property
    def candidates(self) -> list[Candidate]:
        return self.choice.candidates if self.choice else []


def rewrite(
    source: PathLike,
    output: PathLike,
    *,
    mesh: str | Mapping[str, int] | None = None,
    shard: Mapping[str, str] | Iterable[str] | None = None,
    plan: PathLike | None = None,
    ranks: int | None = None,
    memory: int | str | None = None,
    objective: str | None = None,
    cluster: PathLike | None = None,
    save_plan: PathLike | None = None,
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
    model's own annotations do. `ranks` and the next four are for the planner, as in `choose_plan`.
    `strict` makes a fallback an error. `rules` is a Python file that registers rules. `dims` or
    `inputs` give typical sizes for comparing costs; the result serves any. `dump` is a folder for
    the graph after each pass. `progress` is called with a label, the work done and the total.
    """
    progress = progress or (lambda label, done, total: None)
    check_output(output, source)
    request = Request(
        source,
        output,
        mesh=mesh,
        shard=shard,
        plan=plan,
        ranks=ranks,
        memory=memory,
        objective=objective,
        cluster=cluster,
        save_plan=save_plan,
        strict=strict,
        cp_attention=cp_attention,
        rules=rules,
        dims=dims,
        inputs=inputs,
    )
    for file in _dump_files(dump) if dump is not None else ():
        if file.parent.is_dir():
            check_output(file, output, save_plan, *request.files)
    job = request.job(progress)
    run_passes(job, dump, progress)
    if strict:
        refuse_fallbacks(job.fallbacks)
    manifest = _save(job, Path(output), progress)
    request.save_plan()
    return Rewrite(Path(output), manifest, job.warnings, dict(job.typical_sizes), request.choice)


def load_job(source: PathLike, **options: Any) -> tuple[Job, list[PathLike]]:
    """A job before any pass, and the files that it reads. The options are those of `rewrite`."""
    request = Request(source, **options)
    return request.job(), request.files


def run_passes_before(job: Job, stop: type[Pass], start: type[Pass] = PASSES[0]) -> None:
    for make in PASSES[PASSES.index(start) : PASSES.index(stop)]:
        make(job)(job.program.model)


def run_passes(job: Job, dump: PathLike | None = None, progress: Progress | None = None) -> None:
    def write(number: int) -> None:
        if dump is not None:
            with writing(dump):
                Path(dump).mkdir(parents=True, exist_ok=True)
            with atomic(_dump_files(dump)[number]) as file:
                file.write_bytes(snapshot(job).SerializeToString())

    write(0)
    for number, make in enumerate(PASSES, start=1):
        if progress:
            progress(make.name, number - 1, len(PASSES))
        make(job)(job.program.model)
        write(number)


def _dump_files(folder: PathLike) -> list[Path]:
    names = "load", *(make.name for make in PASSES)
    return [Path(folder, f"{number:02}_{name}.onnx") for number, name in enumerate(names)]


def _save(job: Job, path: Path, progress: Progress) -> Manifest:
    proto, manifest = finish(job)
    total = stored_bytes(manifest)
    done = 0

    def on_written(count: int) -> None:
        nonlocal done
        done += count
        progress("write weights", done, total)
        if done == total:
            check_unchanged(job.program.model)

    return save_sharded(path, proto, manifest, shard_reader(job.program.graph), on_written)
