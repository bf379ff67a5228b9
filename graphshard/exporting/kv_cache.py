"""One step of generation: a call of a Hugging Face model that takes and gives a KV cache."""

from typing import Any

import onnx_ir as ir
import torch
import transformers
from onnx_ir.passes import common

from graphshard.errors import InputError
from graphshard.exporting.call import ModuleCall, Tensors, named_tensors, usual_dims
from graphshard.exporting.pretrained_call import BATCH, EARLIER, TOKENS, ones, takes
from graphshard.graph.facts import reads
from graphshard.graph.recorded_task import DECODER_INPUT
from graphshard.graph.training_form import TRAINING_FORM, UNTRAINABLE

PAST, PRESENT = "past_key_values", "present"
# An input of the trace alone. The nodes that read it mark where the encoder's work ends.
_SEAM = "encoder_seam"
_DECODED = 6  # like no other size of the example


def cached_call(plain: ModuleCall) -> ModuleCall:
    model = plain.module
    if DECODER_INPUT in plain.inputs:
        return _encoder_decoder_call(plain)

    def step(tensors: Tensors) -> Tensors:
        cache = _filled_cache(tensors)
        return named_tensors({"logits": _logits(model, tensors, cache), PRESENT: _layers(cache)})

    past = _past(model, step, {"input_ids": ones(EARLIER)}, f"{PRESENT}.")
    inputs = {"input_ids": ones(TOKENS), "attention_mask": ones(EARLIER + TOKENS)}
    if takes(model, "position_ids"):
        inputs["position_ids"] = torch.arange(EARLIER, EARLIER + TOKENS).repeat(BATCH, 1)
    dims = usual_dims(inputs) | {name: {0: "batch", 2: "past"} for name in past}
    dims["attention_mask"][1] = "total"
    return ModuleCall(model, step, inputs | past, dims)


def _encoder_decoder_call(plain: ModuleCall) -> ModuleCall:
    """It runs the encoder at every step, until `encode_once` has changed its graph."""

    def step(tensors: Tensors) -> Tensors:
        own, cross = _filled_cache(tensors), _SeamedCache(tensors[_SEAM])
        logits = _logits(plain.module, tensors, transformers.EncoderDecoderCache(own, cross))
        pairs = zip(_layers(own), _layers(cross), strict=True)
        layers = [{"decoder": decoder, "encoder": encoder} for decoder, encoder in pairs]
        return named_tensors({"logits": logits, PRESENT: layers})

    inputs = plain.inputs | {_SEAM: torch.tensor([False])}
    past = _past(plain.module, step, inputs | {DECODER_INPUT: ones(_DECODED)}, ".decoder.")
    dims = {**plain.dims, **{name: {0: "batch", 2: "past"} for name in past}}
    return ModuleCall(plain.module, step, inputs | past, dims)


class _SeamedCache(transformers.DynamicCache):
    def __init__(self, seam: torch.Tensor) -> None:
        super().__init__()
        self._seam = seam

    def update(self, key: torch.Tensor, value: torch.Tensor, *rest: Any, **named: Any) -> Any:
        marked = (torch.where(self._seam, 0, tensor) for tensor in (key, value))
        return super().update(*marked, *rest, **named)


def _filled_cache(tensors: Tensors) -> Any:
    # Without the config, layers with a sliding window keep every token, and only mask.
    cache = transformers.DynamicCache()
    past = [tensor for name, tensor in tensors.items() if name.startswith(PAST)]
    for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
        cache.update(key, value, layer)
    return cache


def _logits(model: Any, tensors: Tensors, cache: Any) -> Any:
    rest = {name: tensor for name, tensor in tensors.items() if not name.startswith((PAST, _SEAM))}
    rest["cache" if takes(model, "cache") else PAST] = cache
    return model(**rest, use_cache=True, return_dict=True).logits


def _layers(cache: Any) -> list[Tensors]:
    return [{"key": layer.keys, "value": layer.values} for layer in cache.layers]


def _past(model: Any, step: Any, inputs: Tensors, part: str) -> Tensors:
    """An example of the cache's tensors that have `part` in their names."""
    refusal = f"a {model.config.model_type} model has no plain KV cache: drop --kv-cache"
    try:
        with torch.no_grad():
            first = step(inputs)
    except Exception as error:  # of any class, from a model that keeps another kind of state
        raise InputError(refusal) from error
    if past := {name.replace(PRESENT, PAST): t for name, t in first.items() if part in name}:
        return past
    raise InputError(refusal)


def encode_once(model: ir.Model) -> None:
    """Moves the encoder, and the projections of its keys and values, into an If that runs only
    while the cache of those is empty. Leaves a model without an encoder as it is."""
    graph = model.graph
    seam = next((value for value in graph.inputs if value.name == _SEAM), None)
    if seam is None:
        return
    presents = [y for y in graph.outputs if ".encoder." in (y.name or "")]
    marks = [_mark_before(present, seam) for present in presents]
    pasts = [_input_for(present) for present in presents]
    fresh = [ir.node("Identity", mark.inputs[2:]) for mark in marks]
    kept = [ir.node("Identity", [past]) for past in pasts]
    length = ir.node("Shape", pasts[:1], {"start": 2, "end": 3})
    is_filled = ir.node("Cast", length.outputs, {"to": ir.DataType.BOOL})
    encoder = _only_needed_by(graph, marks)
    branches = {
        "then_branch": _branch("reuse", kept),
        "else_branch": (encoding := _branch("encode", fresh)),
    }
    choice = ir.node("If", is_filled.outputs, branches, num_outputs=len(marks))
    for mark, chosen, *ends in zip(marks, choice.outputs, fresh, kept, strict=True):
        for value in chosen, *(end.outputs[0] for end in ends):
            value.type = mark.outputs[0].type
        chosen.shape = mark.outputs[0].shape
        ir.convenience.replace_all_uses_with(mark.outputs, [chosen], replace_graph_outputs=True)
        chosen.name = mark.outputs[0].name
    graph.remove(marks, safe=True)
    graph.remove(encoder)
    encoding.insert_before(fresh[0], encoder)
    graph.extend([length, is_filled, choice])
    graph.inputs.remove(seam)
    graph.inputs.extend(pasts)
    graph.sort()
    common.NameFixPass()(model)
    model.metadata_props.pop(TRAINING_FORM, None)
    model.metadata_props[UNTRAINABLE] = "it was exported with --kv-cache"


def _mark_before(present: ir.Value, seam: ir.Value) -> ir.Node:
    node = present.producer()
    assert node is not None
    return node if seam in node.inputs else _mark_before([*reads(node)][-1], seam)


def _input_for(present: ir.Value) -> ir.Value:
    assert present.name and present.shape
    _, heads, _, width = present.shape
    shape = ir.Shape(["batch", heads, "encoder_past", width])
    return ir.Value(name=present.name.replace(PRESENT, PAST), type=present.type, shape=shape)


def _only_needed_by(graph: ir.Graph, marks: list[ir.Node]) -> list[ir.Node]:
    needed, others = set(graph.outputs), []
    for node in reversed(graph):
        if node in marks:
            continue
        if needed.isdisjoint(node.outputs):
            others.append(node)
        else:
            needed.update(reads(node))
    return others[::-1]


def _branch(name: str, ends: list[ir.Node]) -> ir.Graph:
    for at, end in enumerate(ends):
        end.outputs[0].name = f"{name}.{at}"
    return ir.Graph([], [end.outputs[0] for end in ends], nodes=ends, name=name)
