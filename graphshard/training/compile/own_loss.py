"""A model's own loss, which TRAINED sets aside so that it runs without labels.

    logits = MatMul (x, w)                          logits = MatMul (x, w)
    loss = SoftmaxCrossEntropyLoss (logits, y)  →

What is set aside lies in the model's metadata, where no runtime looks, until it is trained again.
"""

import base64
import json
import re
from collections.abc import Callable, Collection, Iterable

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphshard.errors import InputError
from graphshard.graph.facts import is_floating, reached, reads, shape_of, subgraphs, values
from graphshard.graph.op import Op, op_name
from graphshard.graph.program import Program, remove_node
from graphshard.graph.publish import is_large
from graphshard.graph.recorded_task import LOGITS
from graphshard.graph.training_form import restate_outputs
from graphshard.training.compile.shapes import inferred_values
from graphshard.training.settings import OUTPUT_LOSS

OWN_LOSS = "graphshard.own_loss"
_VERSION = 1
_LABEL_NAME = re.compile(r"(\w+_)?labels?|targets?|(start|end)_positions", re.IGNORECASE)
# What a loss does to logits before they meet the labels.
_PREPARING = {
    "Cast",
    "Flatten",
    "Identity",
    "LogSoftmax",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
}


def restore_loss(model: ir.Model, loss: str | None) -> str | None:
    """Put back what TRAINED has set aside, and return its `--loss`. This run's is `loss`."""
    if (stored := model.metadata_props.pop(OWN_LOSS, None)) is None:
        return None
    graph = model.graph
    named = {value.name: value for value in values(graph) if value.graph is graph}
    try:
        record = json.loads(stored)
        if record["version"] != _VERSION:
            raise InputError("a later version of graphshard trained the model: upgrade to train it")
        proto = onnx.GraphProto.FromString(base64.b64decode(record["graph"]))
        if any(tensor.external_data for tensor in proto.initializer):
            raise ValueError("it refers to a file")
        aside = ir.serde.deserialize_graph(proto)
        twins = {v: named[v.name] for v in aside.inputs if v.name not in record["labels"]}
        if taken := named.keys() & {value.name for value in values(aside) if value not in twins}:
            raise KeyError(taken.pop())
        own = OUTPUT_LOSS + str(record["loss"])
    except (DecodeError, LookupError, TypeError, ValueError, ir.serde.SerdeError) as error:
        if loss and not loss.startswith(OUTPUT_LOSS):
            return None
        raise InputError(
            f"the loss in the metadata {OWN_LOSS} does not fit the graph ({type(error).__name__}: "
            f"{error}): train the model as it was before other tools changed it, or give a --loss "
            "that reads its first output"
        ) from None
    inputs, outputs, nodes = list(aside.inputs), list(aside.outputs), list(aside)
    aside.inputs.clear()
    aside.outputs.clear()
    aside.remove(nodes)
    for value, twin in twins.items():
        value.replace_all_uses_with(twin)
    for name in list(aside.initializers):
        graph.register_initializer(aside.initializers.pop(name))
    graph.inputs.extend(value for value in inputs if value not in twins)
    graph.extend(nodes)
    graph.outputs.extend(twins.get(value, value) for value in outputs)
    restate_outputs(model)
    return own


def set_loss_aside(model: ir.Model, loss: str | None) -> None:
    """Leave the outputs that need no labels. If there are none, or no labels, nothing is cut."""
    if not loss:
        return
    graph, name = model.graph, loss.removeprefix(OUTPUT_LOSS)
    fed = [value for value in graph.inputs if not value.is_initializer()]
    named = {value for value in fed if _LABEL_NAME.fullmatch(value.name or "")}
    others = [y for y in graph.outputs if y.name != name]
    # A lone number, such as an accuracy, does not tell which inputs the model really has.
    tensors = [y for y in others if y.shape is None or len(y.shape)]
    if not tensors and (logits := _find_logits(model, name, named)):
        graph.outputs.insert(0, logits)
        others, tensors = [logits, *others], [logits]
    unlabelled = [y for y in tensors if named.isdisjoint(_upstream([y], _reads_numbers))]
    predictions = unlabelled or tensors
    numbers = _upstream(predictions, _reads_numbers)
    _measure_instead(graph, [value for value in fed if value in numbers])
    needed = _upstream(predictions)
    labels = [value for value in fed if value not in needed and (value.uses() or value in named)]
    if predictions and labels:
        _cut(model, [y for y in others if _upstream([y]).isdisjoint(labels)], labels, name)


def _cut(model: ir.Model, kept: list[ir.Value], labels: list[ir.Value], loss: str) -> None:
    """A large weight that only the loss reads stays in the graph, since it may lie in a file."""
    graph, needed = model.graph, _upstream(kept)
    nodes = [node for node in graph if needed.isdisjoint(node.outputs)]
    outputs = [y for y in graph.outputs if y not in kept]
    made = dict.fromkeys(value for node in nodes for value in node.outputs if value.name)
    read = dict.fromkeys([*labels, *(value for node in nodes for value in reads(node)), *outputs])
    outer = [value for value in read if value.graph is graph and value not in made]
    constants = [
        value
        for value in outer
        if value.is_initializer()
        and not (value in needed or value.is_graph_input() or is_large(value))
    ]
    describe = ir.serde.serialize_value
    aside = onnx.GraphProto(
        input=[describe(value) for value in outer if value not in constants],
        initializer=[ir.serde.serialize_tensor(v.const_value) for v in constants if v.const_value],
        node=map(ir.serde.serialize_node, nodes),
        output=map(describe, outputs),
        value_info=[describe(v) for v in (*constants, *made) if v.type and v not in outputs],
    )
    for tensor, value in zip(aside.initializer, constants, strict=True):
        tensor.name = value.name or ""
    model.metadata_props[OWN_LOSS] = json.dumps(
        {
            "version": _VERSION,
            "loss": loss,
            "labels": [value.name for value in labels],
            "graph": base64.b64encode(aside.SerializeToString()).decode(),
        }
    )
    graph.outputs[:] = kept
    for node in reversed(nodes):
        remove_node(node)
    for value in labels:
        graph.inputs.remove(value)
    for value in constants:
        del graph.initializers[value.name or ""]


def _reads_numbers(node: ir.Node) -> Iterable[ir.Value]:
    return () if op_name(node) == "Shape" else reads(node)


def _upstream(
    ends: Iterable[ir.Value], operands: Callable[[ir.Node], Iterable[ir.Value]] = reads
) -> set[ir.Value]:
    return reached(ends, lambda value: operands(node) if (node := value.producer()) else ())


def _measure_instead(graph: ir.Graph, real: list[ir.Value]) -> None:
    """An exporter may take the batch size from the labels, where a `real` input has it too."""

    def measured(node: ir.Node, value: ir.Value) -> list[object]:
        op, dims = Op(node), [getattr(dim, "value", dim) for dim in value.shape or ()]
        return dims[op.attribute("start", 0) : op.attribute("end", None)]

    for value in [value for value in graph.inputs if value not in real]:
        for node in [node for node in value.consumers() if op_name(node) == "Shape"]:
            dims = measured(node, value)
            twin = next((each for each in real if measured(node, each) == dims), None)
            if twin and dims and None not in dims:
                node.replace_input_with(0, twin)


def _find_logits(model: ir.Model, loss: str, labels: Collection[ir.Value]) -> ir.Value | None:
    """A new output, if the labels meet just one tensor that comes from weights and other inputs."""
    graph = model.graph
    if not labels or any(value.name == LOGITS for value in graph.outputs):
        return None
    labelled, varying = set(labels), {v for v in graph.inputs if not v.is_initializer()}
    learnt = {v for v in graph.initializers.values() if v.const_value and v.const_value.size > 1}
    learnt, met = set(filter(is_floating, learnt)), set()
    leading = _upstream(y for y in graph.outputs if y.name == loss)
    for node in [node for node in graph if leading.intersection(node.outputs)]:
        operands = set(_reads_numbers(node))
        if operands & labelled and op_name(node) != "CastLike":
            if node.op_type in ("Conv", "Gemm", "MatMul") or any(subgraphs(node)):
                return None  # the labels feed the model itself
            met |= (operands & learnt & varying) - labelled
        elif op_name(node) == "CastLike":
            operands = {Op(node).input()}
        for marked in labelled, varying, learnt:
            marked.update(node.outputs if operands & marked else ())
    if len(met) != 1:
        return None
    chain = [met.pop()]
    while (source := chain[0].producer()) and op_name(source) in _PREPARING:
        chain.insert(0, Op(source).input())
    known = inferred_values(model)
    logits = max(chain, key=lambda v: (v.name == LOGITS, len(shape_of(known[v.name]) or ())))
    dtype, shape = known[logits.name].dtype, shape_of(known[logits.name])
    if dtype is None or not shape:
        return None
    if logits.name != LOGITS:
        end = ir.Value(name=Program(model).name(LOGITS))
        graph.append(ir.node("Identity", [logits], outputs=[end]))
        logits = end
    logits.type = ir.TensorType(dtype)
    logits.shape = ir.Shape([size if isinstance(size, int) else str(size) for size in shape])
    return logits
