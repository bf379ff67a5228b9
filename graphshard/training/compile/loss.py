"""Which loss a model is trained with, and the outputs that it reads."""

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph import recorded_task
from graphshard.graph.builder import Builder
from graphshard.graph.facts import is_floating, known_shape, shape_of
from graphshard.passes.context import Context
from graphshard.training.compile.loss_terms import LossTerms
from graphshard.training.settings import CONTRASTIVE, LOSSES, OUTPUT_LOSS, Settings

# The losses over classes, and the least rank of what they read.
_OVER_CLASSES = {"cross-entropy": 2, "causal-lm": 3, "span": 2}


def choose_loss(model: ir.Model, settings: Settings, set_aside: str | None) -> str:
    """`set_aside` is the model's own loss, if it was trained with one before."""
    loss = settings.loss or (None if settings.head else set_aside)
    task = model.metadata_props.get(recorded_task.TASK)
    if loss is None:
        loss = model.metadata_props.get(recorded_task.LOSS, "") if task else "cross-entropy"
        if loss not in LOSSES:
            raise InputError(
                f"this {task} model has no default loss, since in transformers it has none of "
                f"{', '.join(LOSSES)}: choose a --loss, or export a module that returns its loss "
                f"and give --loss {OUTPUT_LOSS}NAME"
            )
    if settings.label_smoothing and loss not in _OVER_CLASSES:
        raise InputError(f"--label-smoothing is for {', '.join(_OVER_CLASSES)}, not {loss}")
    if settings.similarity_scale and loss != CONTRASTIVE:
        raise InputError(f"--similarity-scale is for {CONTRASTIVE}, not {loss}")
    if settings.accumulate > 1 and loss == CONTRASTIVE:
        raise InputError(
            "--accumulate would change the contrastive loss, in which each row meets all others "
            "of its batch: leave it out, and save memory with --recompute or more ranks"
        )
    return loss


def loss_outputs(graph: ir.Graph, loss: str) -> list[ir.Value]:
    outputs = {value.name: value for value in graph.outputs}
    listed = ", ".join(map(repr, outputs))
    if loss == "span":
        if len(outputs) < 2:
            raise InputError(f"--loss span reads start and end logits, but there is only {listed}")
        named = [outputs[name] for name in recorded_task.SPAN_LOGITS if name in outputs]
        return named if len(named) == 2 else list(graph.outputs)[:2]
    if loss == CONTRASTIVE and recorded_task.EMBEDDING in outputs:
        return [outputs[recorded_task.EMBEDDING]]
    if not loss.startswith(OUTPUT_LOSS):
        return [graph.outputs[0]]
    if (name := loss.removeprefix(OUTPUT_LOSS)) not in outputs:
        raise InputError(f"--loss names the output {name!r}, but the model has only {listed}")
    return [outputs[name]]


def check_outputs(graph: ir.Graph, loss: str) -> None:
    least = _OVER_CLASSES.get(loss, 0)
    for output in graph.outputs:
        shape = shape_of(output)
        if shape is None or not is_floating(output):
            raise InputError(
                f"the loss reads {output.name!r}, which is no floating-point tensor of known rank"
            )
        if loss == CONTRASTIVE and len(shape) != 2:
            raise InputError(
                f"--loss {loss} needs a vector for each row, but {output.name!r} has shape "
                f"{list(shape)}"
            )
        if len(shape) < least or (loss == "span" and len(shape) > least):
            raise InputError(
                f"--loss {loss} needs an output of {'at least ' * (loss != 'span')}{least} "
                f"dimensions with the classes last, but {output.name!r} has shape {list(shape)}"
            )


def join_outputs(context: Context, loss: str) -> None:
    """Leave the one output that `add_loss` reads."""
    graph = context.program.graph
    if loss == "span":
        b = Builder(context.program, graph, "span")
        joined = b.Concat(*(b.Unsqueeze(each, [1]) for each in graph.outputs), axis=1)
    elif loss.startswith(OUTPUT_LOSS):
        joined = LossTerms(context.program, context.resident).sums
    else:
        return
    joined.shape = ir.Shape([n if isinstance(n, int) else None for n in known_shape(joined)])
    graph.outputs[:] = [joined]
    context.program.sort()
