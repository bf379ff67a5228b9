"""Pooling and a new classifier on an encoder's hidden states. Both are part of TRAINED.

    hidden: [batch, seq, width]        →       pooled = the mean of hidden where attention_mask
                                               logits = Add (MatMul (pooled, weight), bias)

The new outputs come first. The metadata tells of them, so that a later run keeps or replaces them.
"""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph import recorded_task
from graphshard.graph.builder import Draft
from graphshard.graph.facts import is_floating, reads, shape_of, values
from graphshard.graph.program import Program, remove_node
from graphshard.graph.recorded_task import EMBEDDING, HIDDEN_STATES, LOGITS, SPAN_LOGITS
from graphshard.graph.training_form import restate_outputs
from graphshard.training.compile.shapes import inferred_values
from graphshard.training.settings import CONTRASTIVE, LOSSES, OUTPUT_LOSS, Settings

HEAD = "graphshard.head"
MAX_NUMBERS = 2**27
_DEVIATION = 0.02  # of a new layer's weights in transformers
_MASK = "attention_mask"
_NO_MASKS = {"input_ids", "position_ids", "segment_ids", "token_type_ids"}


@dataclass(frozen=True)
class Head:
    """A model without one has the default."""

    pooling: str | None = None
    classes: int | None = None
    outputs: list[str] = field(default_factory=list)
    source: str = field(default="", compare=False)  # the output that it reads
    weights: list[str] = field(default_factory=list, compare=False)
    drawn: list[str] = field(default_factory=list, compare=False)  # those that this run starts


def add_head(model: ir.Model, settings: Settings, warnings: list[str]) -> Head:
    """Changes `model`, unless it has the head already. Returns the one that `settings` ask for."""
    present = _recorded(model)
    pooling, classes, loss = settings.pooling, settings.head, settings.loss
    if present.outputs and loss in LOSSES:
        model.metadata_props[recorded_task.LOSS] = loss
    if loss == CONTRASTIVE and not (pooling or classes):
        if present.outputs == [EMBEDDING] or not _lacks_embedding(model):
            return Head()
        if not (pooling := present.pooling):
            pooling = "mean"
            warnings.append("no --pooling given: using mean, as sentence-transformers does")
    if not (pooling or classes):
        return Head() if loss and loss.startswith(OUTPUT_LOSS) else present
    if pooling == present.pooling and not classes and loss != CONTRASTIVE:
        classes = present.classes
    if loss is None and present.outputs and classes == present.classes:
        loss = model.metadata_props.get(recorded_task.LOSS)
    loss = loss or ("mse" if classes == 1 else "cross-entropy")
    pooling = pooling or (None if loss in ("span", "causal-lm") else present.pooling)
    _check_choice(pooling, classes, loss)
    outputs = [*SPAN_LOGITS] if loss == "span" else [LOGITS if classes else EMBEDDING]
    head = Head(pooling, classes, outputs)
    if head == present:
        head = present
    else:
        if present.classes:
            warnings.append(f"the model's head for {present.classes} classes is replaced")
        elif not present.outputs and EMBEDDING in set(outputs) & _outputs(model).keys():
            warnings.append(f"--pooling replaces the model's own {EMBEDDING!r}")
        head = _attach(model, head, present, settings.seed)
    notes = model.metadata_props
    notes[HEAD] = json.dumps(asdict(replace(head, drawn=[])))
    notes[recorded_task.TASK], notes[recorded_task.LOSS] = _task(head), loss
    return head


def _check_choice(pooling: str | None, classes: int | None, loss: str) -> None:
    if loss.startswith(OUTPUT_LOSS):
        raise InputError(f"--loss {loss} would not read --head or --pooling: leave them out")
    if classes and loss == CONTRASTIVE:
        raise InputError("--loss contrastive compares embeddings: leave out --head")
    if pooling and loss in ("span", "causal-lm"):
        raise InputError(f"--loss {loss} needs logits for each token: leave out --pooling")
    if not classes and loss not in (CONTRASTIVE, "mse"):
        raise InputError(
            "--pooling gives an embedding, which has no classes: add --head N for a classifier, "
            "or give --loss contrastive for pairs"
        )
    if loss == "span" and classes != 2:
        raise InputError(f"--loss span needs --head 2, for the start and the end, not {classes}")
    if classes == 1 and loss not in ("mse", "bce"):
        raise InputError(f"over one class, {loss} is always 0: give --head 2, --loss bce or mse")


def _task(head: Head) -> str:
    if not head.classes:
        return "feature-extraction"
    if head.outputs != [LOGITS]:
        return "question-answering"
    return "text-classification" if head.pooling else "token-classification"


def _outputs(model: ir.Model) -> dict[str | None, ir.Value]:
    return {value.name: value for value in model.graph.outputs}


def _recorded(model: ir.Model) -> Head:
    """A record that another tool has outdated counts as none."""
    try:
        head = Head(**json.loads(model.metadata_props[HEAD]))
        stored = set(head.weights) <= model.graph.initializers.keys()
        return head if stored and {head.source, *head.outputs} <= _outputs(model).keys() else Head()
    except (KeyError, TypeError, ValueError):
        return Head()


def _lacks_embedding(model: ir.Model) -> bool:
    outputs, first = _outputs(model), model.graph.outputs[0]
    if EMBEDDING in outputs or first.name in (LOGITS, *SPAN_LOGITS):
        return EMBEDDING not in outputs
    return len(shape_of(inferred_values(model)[first.name]) or ()) != 2


def _attach(model: ir.Model, head: Head, present: Head, seed: int) -> Head:
    graph, outputs = model.graph, _outputs(model)
    name = present.source or next((n for n in HIDDEN_STATES if n in outputs), graph.outputs[0].name)
    dtype, dims, width = _hidden_states(model, outputs[name], head)
    displaced = outputs.keys() & {*present.outputs, *head.outputs}
    _drop_outputs(graph, displaced)
    program = Program(model)
    for value in [value for value in values(graph) if value.name in head.outputs]:
        value.name = program.name(value.name or "")

    wide = ir.DataType.DOUBLE if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    b, weights = _OwnOpset(program, graph, "/classifier" if head.classes else "/pooling"), []
    y = outputs[name] if dtype == wide else b.Cast(outputs[name], to=wide)
    if head.pooling:
        y = b.Gather(y, 0, axis=1) if head.pooling == "first" else _mean(b, y, wide)
        del dims[1]
    if head.classes:
        start = np.random.default_rng(seed).standard_normal((width, head.classes), np.float32)
        for part, array in ("weight", start * _DEVIATION), ("bias", np.zeros(head.classes)):
            tensor = ir.tensor(array.astype(wide.numpy()))
            weights.append(program.initializer(f"classifier.{part}", tensor))
        y, width = b.Add(b.MatMul(y, weights[0]), weights[1]), head.classes
    if len(head.outputs) == 2:
        ends = [b.Gather(y, at, axis=2) for at in (0, 1)]
    else:
        ends, dims = [y], [*dims, width]
    for end, output in zip(ends, head.outputs, strict=True):
        end.name, end.type, end.shape = output, ir.TensorType(wide), ir.Shape(dims)
    graph.outputs[:] = [*ends, *graph.outputs]
    model.ir_version = max(model.ir_version, 4)  # before, every initializer was an input
    restate_outputs(model, b.nodes, displaced)
    names = [weight.name or "" for weight in weights]
    return replace(head, source=name or "", weights=names, drawn=names)


def _hidden_states(
    model: ir.Model, output: ir.Value, head: Head
) -> tuple[ir.DataType | None, list[int | ir.SymbolicDim | None], int]:
    """The element type, the leading dimensions and the width of `output`, if `head` can read it."""
    flag, name = "--pooling" if head.pooling else "--head", output.name
    if name in (LOGITS, *SPAN_LOGITS):
        raise InputError(
            f"{flag} reads hidden states, but the model gives {name!r}: train it as it is, or "
            "export it with --task feature-extraction"
        )
    known = inferred_values(model)[name]
    shape = list(shape_of(known) or ())
    ranks = [3] if head.pooling or len(head.outputs) == 2 else [3, 2]
    if not is_floating(known) or len(shape) not in ranks or not isinstance(shape[-1], int):
        pooled = ", which is pooled already" * (len(shape) == 2 and is_floating(known))
        raise InputError(
            f"{flag} reads floating-point hidden states of shape [batch, tokens, width], with a "
            f"fixed width, but {name!r} is {known.dtype} of shape {shape}{pooled}"
        )
    if (head.classes or 0) * shape[-1] > MAX_NUMBERS:
        raise InputError(
            f"--head {head.classes} on a width of {shape[-1]} is past the limit of "
            f"{MAX_NUMBERS:,} numbers"
        )
    declared = list(output.shape or ())
    leading = declared[:-1] if len(declared) == len(shape) else [None] * (len(shape) - 1)
    return known.dtype, list(leading), shape[-1]


def _drop_outputs(graph: ir.Graph, names: Collection[str | None]) -> None:
    """And all that only they need."""
    stack = [value for value in graph.outputs if value.name in names]
    graph.outputs[:] = [value for value in graph.outputs if value not in stack]
    while stack:
        node = (value := stack.pop()).producer()
        results = node.outputs if node else [value]
        if any(each.uses() or each.is_graph_output() or each.is_graph_input() for each in results):
            continue
        if node and node.graph is graph:
            stack += reads(node)
            remove_node(node)
        elif graph.initializers.get(value.name or "") is value:
            del graph.initializers[value.name or ""]


class _OwnOpset(Draft):
    """Adds nodes to a model that keeps its opset, however old."""

    def along(self, op_type: str, x: ir.Value, axis: int, **attributes: int) -> ir.Value:
        opsets = self.program.model.opset_imports
        since = 18 if op_type == "ReduceMean" else 13
        if opsets.get("", opsets.get("ai.onnx", 0)) < since:
            return self.node(op_type, [x], {"axes": [axis], **attributes})[0]
        return self.node(op_type, [x, np.array([axis], np.int64)], attributes)[0]


def _mean(b: _OwnOpset, hidden: ir.Value, dtype: ir.DataType) -> ir.Value:
    if (mask := _find_mask(b.program.graph)) is None:
        return b.along("ReduceMean", hidden, 1, keepdims=0)
    kept = b.along("Unsqueeze", b.Cast(mask, to=dtype), 2)
    total, count = (b.along("ReduceSum", x, 1, keepdims=0) for x in (b.Mul(hidden, kept), kept))
    return b.Div(total, b.Max(count, b.Constant(value=ir.tensor(np.array(1e-9, dtype.numpy())))))


def _find_mask(graph: ir.Graph) -> ir.Value | None:
    """None only where no input can be one."""
    inputs = {value.name or "": value for value in graph.inputs if not value.is_initializer()}
    tables = [
        name for name, value in inputs.items() if value.shape is None or len(value.shape) == 2
    ]
    masks = [_MASK] if _MASK in inputs else [name for name in inputs if "mask" in name.lower()]
    if len(masks) == 1 and masks[0] in tables:
        return inputs[masks[0]]
    if masks or (len(inputs) > 1 and set(tables) - _NO_MASKS):
        raise InputError(
            f"--pooling mean needs an input {_MASK!r} of shape [batch, tokens], and cannot tell "
            f"one among {', '.join(map(repr, inputs))}: rename it, or give --pooling first"
        )
    return None
