"""The changes that give each parameter one tensor of its own, and what they cannot mend."""

import re
from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.facts import is_floating, values

SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


class Repair:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.changed = graph, False
        self._names = {value.name for value in values(graph)}
        self._faults: list[tuple[str, list[ir.Value]]] = []

    def is_weight(self, value: ir.Value | None) -> bool:
        stored = value is not None and value.graph is self.graph and value.const_value is not None
        return stored and value is not None and value.is_initializer() and is_floating(value)

    def add(self, hint: str, array: np.ndarray, notes: dict[str, str]) -> ir.Value:
        name = hint
        while name in self._names:
            name = f"{hint}_{len(self._names) + len(name)}"
        self._names.add(name)
        tensor = ir.tensor(array, name=name)
        value = ir.val(name, tensor.dtype, list(array.shape), const_value=tensor)
        value.metadata_props.update(notes)
        self.graph.register_initializer(value)
        self.changed = True
        return value

    def drop_if_unused(self, weight: ir.Value) -> None:
        if not (weight.uses() or weight.is_graph_output() or weight.is_graph_input()):
            del self.graph.initializers[weight.name or ""]

    def tie(self, copy: ir.Value, weight: ir.Value, op_type: str) -> ir.Node:
        """Compute `copy` from `weight`."""
        del self.graph.initializers[copy.name or ""]
        if copy.is_graph_input():
            self.graph.inputs.remove(copy)
        copy.const_value, self.changed = None, True
        for key in KIND, FOLDED_FROM:
            copy.metadata_props.pop(key, None)
        node = ir.node(op_type, [weight], outputs=[copy], name=f"{copy.name}/tie")
        self.graph.insert_before(self.graph[0], node)
        return node

    def note_fault(self, cause: str, weights: Iterable[ir.Value | None]) -> None:
        """It matters if one of `weights` is trained, or always if there are none."""
        self._faults.append((cause, [w for w in weights if w and self.is_weight(w)]))

    def check(self, trained: Collection[str]) -> None:
        for cause, weights in self._faults:
            names = [weight.name for weight in weights if weight.name in trained]
            if names or not weights:
                freezing = f", or --freeze {names[0]!r}" if names else ""
                raise InputError(
                    f"this model would not train as it does in torch, since its exporter has "
                    f"{cause}: export the module with graphshard.export{freezing}"
                )


def sources_of(weight: ir.Value) -> list[str]:
    """The names of what a weight was folded from."""
    return re.findall(r"'([^']+)'", weight.metadata_props.get(FOLDED_FROM, ""))


def numbers(weight: ir.Value) -> np.ndarray:
    assert weight.const_value is not None
    return weight.const_value.numpy()
