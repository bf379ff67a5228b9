"""`annotate`: store a plan in a model, and change nothing else."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from graphshard.api.choose_plan import PlanRequest
from graphshard.errors import InputError
from graphshard.format.external import byte_count, choose_data_file, external_tensors, read_external
from graphshard.format.files import (
    MAX_MODEL_BYTES,
    PathLike,
    atomic_together,
    check_output,
    read_model,
)
from graphshard.format.source_file import SourceFile
from graphshard.input_sizes import Inputs
from graphshard.passes.manager import PassManager
from graphshard.passes.pipeline import PASSES
from graphshard.passes.propagate.assign_stages import named_stages
from graphshard.passes.propagate.propagate import Propagate
from graphshard.passes.results import Original, Staging
from graphshard.plan.annotations import write_plan
from graphshard.plan.constraints import Constraints
from graphshard.planner.candidate import Choice
from graphshard.sharding import Mesh

_PAGE_BYTES = 4096


@dataclass(frozen=True)
class Annotated:
    """What `annotate` wrote: each annotated value's spec by name, and any warnings."""

    path: Path
    mesh: Mesh
    specs: dict[str, str]
    warnings: list[str]
    choice: Choice | None = None  # the planner's, if it was called for


def annotate(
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
    cp_attention: str | None = None,
    rules: PathLike | None = None,
    dims: Mapping[str, int] | None = None,
    inputs: Inputs | None = None,
) -> Annotated:
    """Copy the model at `source` to `output`, with the plan as ONNX's multi-device annotations.

    The plan is given as for `rewrite`. External data is copied to a file beside `output`.
    """
    output = Path(output)
    check_output(output, source)
    model_file = SourceFile(Path(source))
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
        cp_attention=cp_attention,
        rules=rules,
        dims=dims,
        inputs=inputs,
    )
    data = [SourceFile(file) for file in request.data_files]
    context = request.context()
    manager = PassManager(PASSES, context)
    manager.run(until=Propagate)
    constraints, original = manager[Constraints], manager[Original]
    specs = {
        value.name or "": spec
        for value, spec in constraints.specs.items()
        if value in constraints.asked or (spec.splits and value.name in original.names)
    }
    asked = [value.name or "" for value in constraints.asked]
    stages = named_stages(manager.graph, manager[Staging], original)
    write_plan(model := read_model(source), context.plan, specs, asked, stages)
    _save(model, Path(source).parent, output, [model_file, *data])
    request.save_plan()
    spelled = {name: str(spec) for name, spec in specs.items()}
    return Annotated(output, context.plan.mesh, spelled, context.warnings, request.choice)


def _save(model: onnx.ModelProto, folder: Path, output: Path, sources: list[SourceFile]) -> None:
    stored = external_tensors(model)
    read = (source.path for source in sources)
    targets = [choose_data_file(output, read), output] if stored else [output]
    with atomic_together(targets) as scratches:
        if stored:
            _copy_data(stored, folder, scratches[0], targets[0].name)
        if model.ByteSize() > MAX_MODEL_BYTES:
            raise InputError(f"{output} would pass ONNX's 2 GB limit: use external data")
        scratches[-1].write_bytes(model.SerializeToString())
        for source in sources:
            source.check()


def _copy_data(tensors: Iterable[onnx.TensorProto], folder: Path, path: Path, name: str) -> None:
    with path.open("wb") as file:
        for tensor in tensors:
            if byte_count(tensor) >= _PAGE_BYTES:  # aligned, so that a runtime can map it
                file.write(bytes(-file.tell() % _PAGE_BYTES))
            place = {"location": name, "offset": file.tell(), "length": byte_count(tensor)}
            file.writelines(read_external(tensor, folder))
            del tensor.external_data[:]
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
