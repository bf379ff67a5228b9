"""One run of torch's dynamo exporter, for the graph that infers or the one that trains."""

import io
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.modules.batchnorm import _BatchNorm

from graphshard.errors import InputError
from graphshard.exporting import translations
from graphshard.exporting.autograd import Untrainable, watching
from graphshard.exporting.call import ModuleCall
from graphshard.exporting.hidden_state import attributes, changed, generators
from graphshard.exporting.spellings.layers import cumulative_batch_norm
from graphshard.exporting.state import named_state

_PREFIX = "traced_module"


@dataclass
class Capture:
    """A graph's outputs are the module's, the new values of `updated`, and ends of other kinds."""

    model: ir.Model = field(init=False)
    outputs: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    #: Whether the graph that trains may be another one, even in the same mode.
    misses_training: bool = False
    refusal: Untrainable | None = None


def capture(call: ModuleCall, opset: int, training: bool) -> Capture:
    """Raises Untrainable only for `training`. The module is in the mode that is wanted."""
    found, name = Capture(), type(call.module).__name__
    table = translations.FOR_TRAINING if training else translations.FOR_INFERENCE
    try:
        with redirect_stderr(io.StringIO()):  # a failing trace prints its graph there
            found.model = torch.onnx.export(
                _Flat(call, training, found),
                tuple(x.clone() for x in call.inputs.values()),  # and so no inference tensors
                input_names=list(call.inputs),
                dynamic_shapes=(tuple(dict(call.dims.get(name, {})) for name in call.inputs),),
                custom_translation_table=table,
                opset_version=opset,
                optimize=False,
                verbose=False,
            ).model
    except torch.onnx.OnnxExporterError as error:
        if found.refusal:
            raise found.refusal from None
        raise InputError(f"torch cannot export {name}: {_cause(error)}") from error
    if not found.outputs:
        raise InputError(f"{name} returns no tensor")
    graph = found.model.graph
    for at, output in enumerate(found.outputs):
        old = graph.outputs[at]
        new = graph.outputs[at] = ir.Value(name=output, type=old.type, shape=old.shape)
        graph.append(ir.node("Identity", [old], outputs=[new]))
    _drop_prefix(graph)
    return found


def _cause(error: BaseException) -> str:
    """torch's own words are in terms of its graph."""
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, GuardOnDataDependentSymNode):
        libraries = Path(torch.__file__).parent, Path(__file__).parent
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if not any(map(Path(frame.filename).is_relative_to, libraries)):
                place = f"{Path(frame.filename).name}, line {frame.lineno}"
                return f"its code depends on a tensor's value, in {place}: {frame.line}"
    return str(error).strip().split("\n\n")[0]


class _Flat(torch.nn.Module):
    """Takes and gives tensors by position."""

    def __init__(self, call: ModuleCall, training: bool, found: Capture) -> None:
        super().__init__()
        self.add_module(_PREFIX, call.module)
        # The exporter copies containers among the attributes, and leaves functions alone.
        self._parts: Callable[[], tuple[ModuleCall, Capture]] = lambda: (call, found)
        self._trains = training

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call, found = self._parts()
        if found.refusal:  # the exporter tries again by other means
            raise found.refusal
        before = {name: (t, t._version) for name, t in named_state(call.module).items()}
        kept, states = attributes(call.module), generators()
        try:
            with _cumulative_norms(call.module), watching(self._trains) as mode:
                results = call.run(dict(zip(call.inputs, tensors, strict=True)))
            updated = _updated(call.module, before)
            if self._trains:
                _refuse(before, updated)
        except Untrainable as refusal:
            found.refusal = refusal
            raise
        changes = updated or changed(kept, attributes(call.module)) or states != generators()
        found.misses_training = mode.misses_gradients or bool(changes)
        found.outputs, found.updated = list(results), list(updated) if self._trains else []
        new = (updated[name].clone() for name in found.updated)
        return (*results.values(), *new, *mode.ends)


def _updated(
    module: torch.nn.Module, before: dict[str, tuple[torch.Tensor, int]]
) -> dict[str, torch.Tensor]:
    """The new value of each tensor that was assigned or written to, under its first name."""
    firsts = {id(tensor): name for name, (tensor, _) in reversed(before.items())}
    now, updated = named_state(module), {}
    for name, (old, version) in before.items():
        if name in now and (now[name] is not old or old._version != version):
            updated[firsts[id(old)]] = now[name]
    for path, part in module.named_modules():
        if isinstance(part, _BatchNorm) and part.momentum is not None:  # nothing reads the count
            updated.pop(f"{path}.num_batches_tracked".lstrip("."), None)
    return updated


def _refuse(before: dict[str, tuple[torch.Tensor, int]], updated: dict[str, torch.Tensor]) -> None:
    for name, new in updated.items():
        old = before[name][0]
        if isinstance(old, torch.nn.Parameter) and old.requires_grad:
            raise Untrainable(f"its forward pass changes {name!r}, which is also trained")
        if str(old.shape) != str(new.shape):  # comparing sizes would fix the dynamic ones
            raise Untrainable(f"its forward pass changes the shape of the buffer {name!r}")


@contextmanager
def _cumulative_norms(module: torch.nn.Module) -> Iterator[None]:
    """Their own forward turns a buffer into a Python number, which no trace can follow."""
    norms = [part for part in module.modules() if type(part).forward is _BatchNorm.forward]
    norms = [n for n in norms if n.training and n.track_running_stats and n.momentum is None]
    for norm in norms:
        vars(norm)["forward"] = partial(cumulative_batch_norm, norm)
    try:
        yield
    finally:
        for norm in norms:
            del vars(norm)["forward"]


def _drop_prefix(graph: ir.Graph) -> None:
    """Names and module paths become those of the module itself, not of its wrapper."""
    for value in list(graph.initializers.values()):
        value.name = (value.name or "").removeprefix(f"{_PREFIX}.")
    for notes in graph.metadata_props, *(node.metadata_props for node in graph.all_nodes()):
        notes.pop("pkg.torch.onnx.stack_trace", None)  # it holds the user's paths
        notes |= {k: v.replace(f"{_PREFIX}.", "").replace(_PREFIX, "") for k, v in notes.items()}
