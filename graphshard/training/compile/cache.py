"""A model that has a KV cache, as training runs it: on whole sequences, with nothing before."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphshard.errors import InputError
from graphshard.format.kv_cache import find_caches, token_axis
from graphshard.graph.builder import Draft
from graphshard.graph.facts import is_floating, reads
from graphshard.graph.op import Op, op_name
from graphshard.graph.program import Program, remove_node

MASK, POSITIONS = "attention_mask", "position_ids"
_IDS = "decoder_input_ids", "input_ids", "inputs_embeds"
_SWITCH, _CACHE_POSITION = "use_cache_branch", "cache_position"
_WINDOW_SIZED = "sliding_window_cache"
# Of each op that keeps a cache itself: the inputs about its past, and its presents.
_KEEPERS = {
    "Attention": ((4, 5), (1, 2)),
    "com.microsoft.Attention": ((4,), (1,)),
    "com.microsoft.QAttention": ((8,), (1,)),
    "com.microsoft.GroupQueryAttention": ((3, 4), (1, 2)),
    "com.microsoft.MultiHeadAttention": ((6, 7), (1, 2)),
}


class Cache:
    """The pasts of a model, and the input whose tokens would follow them."""

    def __init__(self, graph: ir.Graph) -> None:
        inputs = {value.name or "": value for value in graph.inputs if not value.is_initializer()}
        found = find_caches(inputs, (value.name or "" for value in graph.outputs))
        self.ids = next((name for name in _IDS if name in inputs), "")
        self._merged = _SWITCH in inputs
        self._windowed = any(Op(node).attribute(_WINDOW_SIZED) for node in graph.all_nodes())
        # A head may have replaced the outputs. A lone `past_values` is a time series.
        self.pasts = {
            past: present
            for past, present in found.items()
            if self.ids and (present or self._merged or past.startswith("past_key_values"))
        }
        if not self._merged and any("encoder" in past for past in self.pasts):
            self.pasts = {}  # it is a later step, and has no other way to the encoder's states
        self.mask = "decoder_" * self.ids.startswith("decoder_") + MASK

    def remove(self, model: ir.Model) -> None:
        """Take the pasts and the presents out of `model`, a clone of the one that was given."""
        if not self.pasts:
            return
        graph = model.graph
        inputs = {value.name: value for value in graph.inputs}
        declared = {value.name: value.shape for value in graph.outputs}
        ids = inputs[self.ids]
        if ids.shape is None or len(ids.shape) < 2:
            raise InputError(f"the input {self.ids!r} must declare its batch and its tokens")
        self.keep_first_step(graph)
        graph.outputs[:] = [v for v in graph.outputs if v.name not in self.pasts.values()]
        program = Program(model)
        b = Draft(program, graph[0], "no_past")
        batch, tokens = (b.Gather(b.Shape(ids), np.array([dim])) for dim in (0, 1))
        for name, present in self.pasts.items():
            past = inputs[name]
            sizes = _sizes_at_start(past, declared.get(present))
            if 0 in sizes:
                _bypass(past, sizes.index(0) + 1)
            if past.uses():
                if None in sizes:
                    raise InputError(f"cannot tell the shape of {name!r} before the first token")
                shape = b.Concat(batch, np.array(sizes, np.int64), axis=0)
                past.replace_all_uses_with(b.Cast(b.ConstantOfShape(shape), to=past.dtype))
            graph.inputs.remove(past)
        if (places := inputs.get(_CACHE_POSITION)) is not None:
            count = b.Range(np.array(0), b.Squeeze(tokens), np.array(1))
            places.replace_all_uses_with(b.Cast(count, to=places.dtype))
            graph.inputs.remove(places)
        _name_alike(ids, [inputs[name] for name in (self.mask, POSITIONS) if name in inputs])

    def keep_first_step(self, graph: ir.Graph) -> None:
        """Leave out a merged decoder's other branch, and the buffers of sliding windows.

        With such a buffer, onnxruntime takes no padded rows.
        """
        for node in graph.all_nodes() if self.pasts else ():
            node.attributes.pop(_WINDOW_SIZED, None)
        if self.pasts and self._merged:
            _take_first_step(graph, next(v for v in graph.inputs if v.name == _SWITCH))

    def refuse_later_steps(self, batch: Mapping[str, Any]) -> None:
        has_past = any(np.size(batch[name]) for name in self.pasts if name in batch)
        if self.pasts and self._merged and np.any(batch.get(_SWITCH, has_past)):
            raise InputError(
                "of a merged decoder, the ranks hold only the branch without a past: give "
                f"whole sequences, with no pasts and no {_SWITCH!r}"
            )
        if self._windowed and has_past:
            raise InputError(
                "the ranks hold this model without the buffers of its sliding windows: give "
                "whole sequences, with no pasts"
            )

    def at_start(self, graph: ir.Graph, ids: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The inputs that tell `graph`, which has its pasts, that nothing comes before `ids`."""
        declared = {value.name: value.shape for value in graph.outputs}
        made = {}
        for value in graph.inputs:
            if value.name in self.pasts:
                sizes = _sizes_at_start(value, declared.get(self.pasts[value.name]))
                if None not in sizes:
                    made[value.name] = np.zeros([len(ids), *(size or 0 for size in sizes)])
            elif value.name == _CACHE_POSITION:
                made[_CACHE_POSITION] = np.arange(ids.shape[1], dtype=float)
        return made


def _sizes_at_start(past: ir.Value, present: ir.Shape | None) -> list[int | None]:
    """All but the batch. A state of fixed size has no 0 among them."""
    if past.shape is None:
        raise InputError(f"the input {past.name!r} must declare its shape")
    open_dims = [dim for dim, size in enumerate(past.shape) if dim and not isinstance(size, int)]
    axis = token_axis(list(past.shape), list(present or ()))
    if axis is None and open_dims:
        axis = len(past.shape) - 2 if len(past.shape) - 2 in open_dims else open_dims[-1]
    sizes = [size if isinstance(size, int) else None for size in past.shape]
    return [0 if dim == axis else size for dim, size in enumerate(sizes)][1:]


def _bypass(past: ir.Value, axis: int) -> None:
    """Let the nodes that would copy their keys behind an empty past do without it."""
    for node in list(past.consumers()):
        op = Op(node)
        if op_name(node) == "Concat" and node.inputs[0] is past and len(node.inputs) == 2:
            if op.axis(rank=len(past.shape or ())) == axis:
                node.replace_input_with(0, node.inputs[1])
                node.resize_inputs(1)
                node.op_type = "Identity"
                node.attributes.clear()
        elif op_name(node) in _KEEPERS:
            pasts, presents = _KEEPERS[op_name(node)]
            for at in filter(op.has, pasts):
                if node.inputs[at] is past:
                    node.replace_input_with(at, None)
            rest = node.outputs[presents[0] :]
            if not any(value.uses() or value.is_graph_output() for value in rest):
                node.resize_outputs(presents[0])


def _name_alike(ids: ir.Value, others: list[ir.Value]) -> None:
    """With no past, a mask is as long as the tokens."""
    assert ids.shape is not None
    dims = [
        size if isinstance(size, int) or size.value else ir.SymbolicDim(f"{ids.name}_dim_{dim}")
        for dim, size in enumerate(ids.shape)
    ]
    ids.shape = ir.Shape(dims)
    for value in others:
        if value.shape is not None and len(value.shape) == 2 and value.shape.is_dynamic(1):
            value.shape = ir.Shape(dims[:2])


def _take_first_step(graph: ir.Graph, switch: ir.Value) -> None:
    """Put a merged decoder's branch without a past in the place of its If."""
    for node in [node for node in switch.consumers() if op_name(node) == "If"]:
        first, later = (Op(node).attribute(f"{side}_branch") for side in ("else", "then"))
        shared = {value for inner in first for value in reads(inner)}
        for value in (value for inner in later for value in reads(inner)):
            tensor = value.const_value if value.is_initializer() else None
            if (
                tensor is not None
                and tensor.size > 1
                and is_floating(value)
                and value not in shared
            ):
                raise InputError(
                    f"the two branches of this merged decoder do not share {value.name!r}, so "
                    "they would differ after training: train the decoder that has no branches"
                )
        ends, nodes = list(first.outputs), list(first)
        first.outputs.clear()
        first.remove(nodes)
        node.prepend(nodes)
        for name in list(first.initializers):
            weight = first.initializers.pop(name)
            while weight.name in graph.initializers:
                weight.name = f"{weight.name}_"
            graph.register_initializer(weight)
        for old, end in zip(node.outputs, ends, strict=True):
            new = ir.Value(name=old.name, type=old.type, shape=old.shape)
            node.prepend(ir.node("Identity", [end], outputs=[new]))
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        remove_node(node)
    shape = [1] * len(switch.shape or ())
    off = ir.node("Constant", [], {"value": ir.tensor(np.zeros(shape, bool))})
    graph[0].prepend(off)
    switch.replace_all_uses_with(off.outputs[0])
    graph.inputs.remove(switch)
