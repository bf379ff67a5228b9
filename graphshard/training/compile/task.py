"""A model with the choice of what to train, and the start of each program that is made from it."""

import hashlib
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.format.manifest import Fallback
from graphshard.graph.builder import Draft
from graphshard.graph.facts import set_contents
from graphshard.graph.load import load_model
from graphshard.graph.program import Program
from graphshard.graph.training_form import take_form
from graphshard.passes.context import Context
from graphshard.passes.dump import Dump
from graphshard.passes.manager import PassManager
from graphshard.passes.prepare.infer_sizes import InferSizes
from graphshard.passes.results import Layouts, Original
from graphshard.passes.training.pipeline import TRAINING_PASSES
from graphshard.passes.training.results import BackwardPass, ForwardStages, TrainingSetup
from graphshard.passes.training.set_mode import SetMode
from graphshard.plan.annotations import annotated_plan
from graphshard.plan.syntax import Plan, StageEntry, read_cp_attention
from graphshard.runtime.launch.launcher import find_launcher
from graphshard.runtime.values import Array
from graphshard.sharding import Mesh, ShardingSpec
from graphshard.training.compile.activated import part_activations
from graphshard.training.compile.cache import Cache
from graphshard.training.compile.head import add_head
from graphshard.training.compile.loss import check_outputs, choose_loss, join_outputs, loss_outputs
from graphshard.training.compile.own_loss import restore_loss, set_loss_aside
from graphshard.training.compile.parameters import STATISTIC, choose_weights
from graphshard.training.compile.prediction import PREDICTION_PASSES
from graphshard.training.compile.stored import checksum
from graphshard.training.compile.weighing import Weighing
from graphshard.training.lora.adapters import Adapters
from graphshard.training.plain_export import repair_parameters
from graphshard.training.plain_export.repair import Repair, numbers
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
        resumes: str | None = None,
        dump: Dump | None = None,
        lora_from: Path | None = None,
    ) -> None:
        """`resumes` is the `identity` in the checkpoint that the run goes on from."""
        self.path, self.settings = Path(source), settings
        self._plan, self._cp_attention = plan, cp_attention
        #: The model, with a tensor for each parameter. No pass touches it.
        self.model, self.data_files = load_model(source)
        set_aside = restore_loss(self.model, settings.loss)
        self.adapters = Adapters(self.model)
        # A run that began with the tensors as they are stored must go on with those.
        as_stored = resumes is not None and resumes == _digest(self.model.graph)
        self._repair = Repair(self.model.graph) if as_stored else repair_parameters(self.model)
        self.head = add_head(self.model, settings, head_warnings := list[str]())
        self.cache = Cache(self.model.graph)
        self.loss = choose_loss(self.model, settings, set_aside)
        #: The model's own loss, which TRAINED sets aside.
        self.own_loss = self.loss if self.loss.startswith(OUTPUT_LOSS) else set_aside
        self.adapters.choose(self.model, settings)
        #: What the file had in the place of the head's weights that `lora_from` gives.
        self._replaced = self._start_from(lora_from) if lora_from else {}
        #: The training program, with sizes inferred. An engine takes it further.
        self.manager = manager = self._canonical(watch=dump)
        self.plan, self.warnings = manager.context.plan, manager.context.warnings
        self.warnings += head_warnings
        if self.adapters.were_inputs and not (lora_from or resumes):
            self.warnings.append(
                f"what {self.path} has learnt is in its adapter file, so training starts from the "
                "base model: to go on instead, give that file as --lora-from"
            )
        names = {name for part in self.model.graphs() for name in part.initializers}
        names |= self.adapters.names()
        self.weights = choose_weights(
            manager.graph, manager[Original], names, freeze, unfreeze, self.head.weights
        )
        self._trained = {weight.name for weight in self.weights if not weight.frozen}
        if settings.lora and self._trained.isdisjoint(self.adapters.names()):
            raise InputError(
                "no adapter would be trained: --lora freezes the rest itself, so --freeze less, "
                "and give --lora-on layers that the loss reads"
            )
        self._repair.check(self._trained)
        self._infer_sizes(manager)
        join_outputs(manager.context, self.loss)
        self.weighing = self._weighing(evaluates=False)
        if settings.accumulate > 1:
            self.weighing.require_parts("--accumulate", "Train with --accumulate 1")

    def _start_from(self, path: Path) -> dict[str, ir.TensorProtocol | None]:
        head, replaced = {n: self.model.graph.initializers[n] for n in self.head.weights}, {}
        given = self.adapters.start_from(path, {name: numbers(head[name]) for name in head})
        for name, array in given.items():
            replaced[name] = head[name].const_value
            head[name].const_value = ir.tensor(array, name=name)
        return replaced

    @property
    def fallbacks(self) -> list[Fallback]:
        layouts = self.manager.get(Layouts)
        return layouts.fallbacks if layouts else []

    def evaluation(self, stored_specs: Mapping[str, ShardingSpec]) -> PassManager:
        """As `manager`, for the loss alone. It keeps the stages and the weights of training."""
        manager = self._canonical(evaluates=True, plan=self._staged_plan())
        self._infer_sizes(manager, evaluates=True)
        join_outputs(manager.context, self.loss)
        manager.give(replace(manager[TrainingSetup], stored_specs=stored_specs))
        return manager

    def deployed(self) -> ir.Model:
        """A copy with the inputs and the outputs of TRAINED."""
        set_loss_aside(model := self.model.clone(), self.own_loss)
        take_form(model, training=False)
        self.cache.keep_first_step(model.graph)
        return model

    def prediction(self, stored_specs: Mapping[str, ShardingSpec]) -> PassManager:
        """As `evaluation`, for the outputs of TRAINED in their order, and in its precision."""
        self.adapters.attach(model := self.deployed())
        program = Program(model)
        for at, output in enumerate(program.graph.outputs):
            if output.is_initializer():  # it would lose its name, by which the ranks hold it
                program.graph.outputs[at] = Draft(program, program.graph, "output").Identity(output)
        manager = PassManager(PREDICTION_PASSES, Context(program, self._staged_plan(), []))
        manager.give(BackwardPass([], {}))
        manager.run(until=InferSizes)
        self._set_up(manager, evaluates=True)
        manager.give(replace(manager[TrainingSetup], amp=False, stored_specs=stored_specs))
        return manager

    def _staged_plan(self) -> Plan:
        named = self.manager[ForwardStages].by_name.items()
        stages = tuple(StageEntry(*each, from_model=True) for each in named)
        return replace(self.plan, stages=stages)

    @cached_property
    def evaluation_weighing(self) -> Weighing:
        """A module may compute another loss in eval mode."""
        return self._weighing(evaluates=True)

    def _weighing(self, evaluates: bool) -> Weighing:
        if not self.loss.startswith(OUTPUT_LOSS):
            return Weighing.of_means(2 if self.loss == "span" else 1)
        self._infer_sizes(manager := self._canonical(evaluates), evaluates)
        return Weighing.of_own_loss(manager.context, manager[Original], self.loss)

    def _infer_sizes(self, manager: PassManager, evaluates: bool = False) -> None:
        self._set_up(manager, evaluates)
        manager.run(until=SetMode)
        check_outputs(manager.graph, self.loss)

    def _set_up(self, manager: PassManager, evaluates: bool) -> None:
        initializers, settings = manager.graph.initializers, self.settings
        weights = [weight for weight in self.weights if weight.name in initializers]
        setup = TrainingSetup(
            [initializers[weight.name] for weight in weights if not weight.frozen],
            evaluates,
            self.loss,
            settings.label_smoothing,
            settings.amp,
            settings.zero,
            similarity_scale=settings.similarity_scale,
            recompute=bool(settings.recompute),
        )
        manager.give(setup)
        # However small, a weight that changes must not be taken for a constant.
        for weight in weights:
            if weight.frozen in (None, STATISTIC):
                set_contents(initializers[weight.name], None)
                manager.context.resident.add(weight.name)

    @cached_property
    def identity(self) -> str:
        """Tells models apart by their ops and by their weights before training."""
        digest = _digest(self.model.graph, self.head.drawn, self._replaced)
        digest += "-repaired" * self._repair.changed
        if arrays := [*self.adapters.earlier, *self.frozen_starts]:
            digest += f"-{zlib.crc32(b''.join(array.tobytes() for array in arrays)):08x}"
        return digest

    @property
    def frozen_starts(self) -> list[Array]:
        """New weights that are not trained. Neither the model's file nor a checkpoint has them."""
        names = sorted({*self.head.drawn, *self._replaced} - self._trained)
        head = (numbers(self.model.graph.initializers[name]) for name in names)
        return [*head, *self.adapters.frozen_starts(self._trained)]

    def _canonical(
        self, evaluates: bool = False, plan: Plan | None = None, watch: Dump | None = None
    ) -> PassManager:
        model, warnings = self.model.clone(), list[str]()
        plan = plan or self._choose_plan(model, warnings)
        take_form(model, training=not evaluates)
        self.cache.remove(model)
        self.adapters.attach(model)
        part_activations(model)
        model.graph.outputs[:] = loss_outputs(model.graph, self.loss)
        manager = PassManager(TRAINING_PASSES, Context(Program(model), plan, warnings), watch)
        manager.run(until=InferSizes)
        return manager

    def _choose_plan(self, model: ir.Model, warnings: list[str]) -> Plan:
        plan = self._plan or annotated_plan(model, warnings.append)
        if plan is None:
            launcher = find_launcher()
            plan = Plan(Mesh({"dp": launcher.size if launcher else 1}))
            warnings.append(f"no plan given: using {plan.mesh}")
        method = read_cp_attention(self._cp_attention or plan.cp_attention)
        return replace(plan, cp_attention=method)


def _digest(
    graph: ir.Graph,
    drawn: Collection[str] = (),
    replaced: Mapping[str, ir.TensorProtocol | None] | None = None,
) -> str:
    """The `drawn` weights start from the seed, which a resumed run may change."""
    digest = hashlib.sha256(" ".join(node.op_type for node in graph.all_nodes()).encode())
    for name, weight in sorted(graph.initializers.items()):
        tensor = (replaced or {}).get(name, weight.const_value)
        if tensor is not None and tensor.dtype != ir.DataType.STRING:
            digest.update(f"{name} {tensor.shape} {name in drawn or checksum(tensor)}".encode())
    return digest.hexdigest()[:16]
