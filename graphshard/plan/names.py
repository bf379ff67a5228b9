"""What a NAME stands for: values, torch parameters or torch modules."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from graphshard.graph.facts import is_arithmetic, values
from graphshard.graph.packed import PART_OF
from graphshard.graph.torch_names import Parameter, TorchNames, owner
from graphshard.spelling import Spellings


class Target(NamedTuple):
    """A value under one of its names."""

    name: str
    value: ir.Value
    parameter: Parameter | None = None


class Names:
    def __init__(
        self, graph: ir.Graph, original_names: Collection[str], *, nodes: bool = False
    ) -> None:
        """With `nodes`, their names match too."""
        self.torch = TorchNames.of(graph)
        self._original = original_names
        self._values: defaultdict[str, list[ir.Value]] = defaultdict(list)
        for value in dict.fromkeys(values(graph)):
            for name in filter(None, (value.name, value.meta.get(PART_OF))):
                self._values[name].append(value)
        self._members: defaultdict[str, list[str]] = defaultdict(list)
        for path in self.torch.parameters:
            for module in _ancestors(path):
                self._members[module].append(path)
        everything = *original_names, *self.torch.parameters, *self.torch.modules
        everything += tuple(self.torch.nodes) if nodes else ()
        self.match = Spellings(everything).match

    def values(self, name: str) -> list[ir.Value]:
        """The value of that name, or its parts."""
        return self._values[name]

    def tensors(self, names: Iterable[str]) -> list[Target]:
        """The parameters and values among `names`, each value under its first name."""
        found: dict[ir.Value, Target] = {}
        for name in sorted(names, key=lambda name: name not in self.torch.parameters):
            for target in self._tensors(name):
                found.setdefault(target.value, target)
        return list(found.values())

    def _tensors(self, name: str) -> Iterator[Target]:
        for parameter in self.torch.parameters.get(name, ()):
            yield from (Target(name, value, parameter) for value in self._values[parameter.weight])
        if name in self._original:
            yield from (Target(name, value) for value in self._values[name])

    def modules(self, names: Iterable[str]) -> list[str]:
        """The modules among `names` that lie in none of the others."""
        found = dict.fromkeys(name for name in names if name in self.torch.modules)
        return [path for path in found if found.keys().isdisjoint(_ancestors(path))]

    def outputs(self, module: str) -> list[Target]:
        leaving = self.torch.modules[module]
        for names in leaving.results, leaving.shared:
            made = [v for name in names for v in self._values[name] if _is_computed(v)]
            if made:
                return [Target(module, value) for value in made]
        return []

    def parameters(self, module: str) -> list[Target]:
        """Those of the module and of all modules in it."""
        return self.tensors(self._members[module])


def _ancestors(path: str) -> Iterator[str]:
    while path := owner(path):
        yield path


def _is_computed(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and not is_arithmetic(producer)
