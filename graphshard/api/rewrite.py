"""`rewrite`: from a model and a plan to a sharded model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from graphshard.api.choose_plan import PlanRequest
from graphshard.format.files import PathLike, check_output
from graphshard.format.manifest import Manifest
from graphshard.format.save import save_sharded
from graphshard.format.weights import stored_bytes
from graphshard.graph.stored import check_unchanged, shard_reader
from graphshard.input_sizes import Inputs
from graphshard.passes.dump import Dump
from graphshard.passes.finish import finish
from graphshard.passes.manager import PassManager
from graphshard.passes.pipeline import PASSES
from graphshard.passes.results import Layouts, TypicalSizes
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

    `mesh`, `shard` and the file `plan` make up the plan (docs/sharding.md); with none of them, the
    model's own annotations do. `ranks` and the next four are for the planner, as in `choose_plan`.
    `strict` makes a fallback an error. `rules` is a Python file that registers rules. `dims` or
    `inputs` give typical sizes for comparing costs; the result serves any. `dump` is a folder for
    the graph after each pass. `progress` is called with a label, the work done and the total.
    """
    progress = progress or (lambda label, done, total: None)
    check_output(output, source)
    request = PlanRequest(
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
    watch = None if dump is None else Dump(dump, PASSES, output, save_plan, *request.files)
    manager = PassManager(PASSES, request.context(progress), watch)
    manager.run(progress=progress)
    if strict:
        refuse_fallbacks(manager[Layouts].fallbacks)
    manifest = _save(manager, Path(output), progress)
    request.save_plan()
    sizes = dict(manager[TypicalSizes].given)
    return Rewrite(Path(output), manifest, manager.context.warnings, sizes, request.choice)


def _save(manager: PassManager, path: Path, progress: Progress) -> Manifest:
    proto, manifest = finish(manager)
    total = stored_bytes(manifest)
    done = 0

    def on_written(count: int) -> None:
        nonlocal done
        done += count
        progress("write weights", done, total)
        if done == total:
            check_unchanged(manager.context.program.model)

    return save_sharded(path, proto, manifest, shard_reader(manager.graph), on_written)
