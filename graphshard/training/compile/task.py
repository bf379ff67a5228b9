"""A model with the choice of what to train, and the start of each program that is made from it."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.graph.facts import is_floating, set_contents, shape_of
from graphshard.graph.load import load_model
from graphshard.graph.program import Program
from graphshard.passes.prepare.canonicalize import Canonicalize
from graphshard.passes.prepare.infer_sizes import InferSizes
from graphshard.passes.training.context import TrainingJob
from graphshard.plan.annotations import annotated_plan
from graphshard.plan.syntax import Plan, read_cp_attention
from graphshard.runtime.launch.launcher import find_launcher
from graphshard.sharding import Mesh
from graphshard.training.compile.parameters import STATISTIC, choose_weights
from graphshard.training.compile.stored import checksum
from graphshard.training.settings import OUTPUT_LOSS, Settings


class Task:
    def __init__(
        self,
        source: PathLike,
        plan: Plan | None,
        cp_attention: str | None,
        settings: Settings,
        freeze: Sequence[str],
        unfreeze: Sequence[str],
    ) -> None:
        settings = replace(settings, loss=settings.loss or "cross-entropy")
        if settings.label_smoothing or settings.loss in ("bce", "span"):
            raise InputError("this loss is not supported")
        self.path, self.settings = Path(source), settings
        self._plan, self._cp_attention = plan, cp_attention
        #: The model as it was read. No pass touches it.
        self.model, self.data_files = load_model(source)
        #: The start of the training program, with sizes inferred.
        self.job = job = self._canonical_job()
        self.plan, graph = job.plan, job.program.graph
        names = {name for part in self.model.graphs() for name in part.initializers}
        self.weights = choose_weights(job, names, freeze, unfreeze)
        self._prepare(job)
        self._check_output(graph.outputs[0])

    def evaluation_job(self) -> TrainingJob:
        job = self._canonical_job()
        job.evaluates = True
        self._prepare(job)
        return job

    def _prepare(self, job: TrainingJob) -> None:
        initializers = job.program.graph.initializers
        job.trained = [initializers[weight.name] for weight in self.weights if not weight.frozen]
        # However small, a weight that changes must not be taken for a constant.
        for weight in self.weights:
            if weight.frozen in (None, STATISTIC):
                set_contents(initializers[weight.name], None)
                job.resident.add(weight.name)
        InferSizes(job).run()

    @cached_property
    def identity(self) -> str:
        """Tells models apart by their ops and by their weights before training."""
        graph = self.model.graph
        digest = hashlib.sha256(" ".join(node.op_type for node in graph.all_nodes()).encode())
        for name, weight in sorted(graph.initializers.items()):
            tensor = weight.const_value
            if tensor is not None and tensor.dtype != ir.DataType.STRING:
                digest.update(f"{name} {tensor.shape} {checksum(tensor)}".encode())
        return digest.hexdigest()[:16]

    def _canonical_job(self) -> TrainingJob:
        settings, model = self.settings, self.model.clone()
        warnings: list[str] = []
        plan = self._choose_plan(model, warnings)
        model.graph.outputs[:] = [self._loss_output(model.graph)]
        job = TrainingJob(
            Program(model),
            plan,
            warnings=warnings,
            loss=settings.loss,
            amp=settings.amp,
            zero=settings.zero,
        )
        Canonicalize(job).run()
        return job

    def _choose_plan(self, model: ir.Model, warnings: list[str]) -> Plan:
        plan = self._plan or annotated_plan(model, warnings.append)
        if plan is None:
            launcher = find_launcher()
            plan = Plan(Mesh({"dp": launcher.size if launcher else 1}))
            warnings.append(f"no plan given: using {plan.mesh}")
        method = read_cp_attention(self._cp_attention or plan.cp_attention)
        if method == "ring":
            method = "gather"
            warnings.append("attention uses gather, not ring: a ring has no backward pass")
        return replace(plan, cp_attention=method)

    def _loss_output(self, graph: ir.Graph) -> ir.Value:
        if not self.settings.loss.startswith(OUTPUT_LOSS):
            return graph.outputs[0]
        outputs = {value.name: value for value in graph.outputs}
        if (name := self.settings.loss.removeprefix(OUTPUT_LOSS)) not in outputs:
            raise InputError(
                f"--loss names the output {name!r}, but {self.path} has only "
                f"{', '.join(map(repr, outputs))}"
            )
        return outputs[name]

    def _check_output(self, output: ir.Value) -> None:
        shape = shape_of(output)
        if shape is None or not is_floating(output):
            raise InputError(
                f"the loss reads {output.name!r}, which is no floating-point tensor of known rank"
            )
        least = {"cross-entropy": 2, "causal-lm": 3}.get(self.settings.loss, 0)
        if len(shape) < least:
            raise InputError(
                f"--loss {self.settings.loss} needs an output of at least {least} dimensions with "
                f"the classes last, but {output.name!r} has shape {list(shape)}"
            )
