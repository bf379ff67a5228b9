"""A model's tensors as a tree of layers, with the layers that repeat folded together."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from graphshard.format.causes import Tensor

_MAX_DEPTH = 12  # deeper modules count as part of the one at this depth
_INLINE = 4  # a module of this many tensors or fewer is listed within its parent
_SHORTEST_BLOCK = 3
_ANCHORS = 32
# What else two tensors must share for their layers to be folded together.
Traits = Callable[[Tensor], Hashable]


@dataclass(eq=False)
class LayerInfo:
    """`repeats` are later layers of the same ops and specs."""

    path: str
    name: str
    members: list[LayerInfo | Tensor] = field(default_factory=list)
    repeats: list[LayerInfo] = field(default_factory=list)

    def tensors(self) -> Iterator[Tensor]:
        """Its own and its members', but not those of its own repeats."""
        for member in self.members:
            if isinstance(member, Tensor):
                yield member
            else:
                for layer in member, *member.repeats:
                    yield from layer.tensors()

    @property
    def sample(self) -> LayerInfo | None:
        """The first member that repeats, or that has such a layer in it."""
        layers = (member for member in self.members if isinstance(member, LayerInfo))
        return next((layer for layer in layers if layer.repeats or layer.sample), None)


def layer_tree(tensors: Sequence[Tensor], traits: Traits) -> list[LayerInfo]:
    """By torch's modules, if most tensors tell theirs, and else by what repeats."""
    inputs = [tensor for tensor in tensors if tensor.role == "input"]
    rest = [tensor for tensor in tensors if tensor.role not in ("input", "constant")]
    named = 2 * sum(bool(tensor.module) for tensor in rest) > len(rest)
    model = _by_modules(rest) if named else LayerInfo("", "model", list(_by_structure(rest)))
    _tidy(model, traits)
    return [layer for layer in (LayerInfo("", "inputs", list(inputs)), model) if layer.members]


def _form(tensor: Tensor) -> Hashable:
    return tensor.op or tensor.role, tensor.spec


def _by_modules(tensors: Sequence[Tensor]) -> LayerInfo:
    layers: dict[tuple[str, ...], LayerInfo] = {(): LayerInfo("", "model")}
    for tensor, path in zip(tensors, _paths(tensors), strict=True):
        for depth in range(1, len(path) + 1):
            if (own := path[:depth]) not in layers:
                layers[own] = LayerInfo(".".join(own), ".".join(own[-1 - own[-1].isdigit() :]))
                layers[own[:-1]].members.append(layers[own])
        layers[path].members.append(tensor)
    return layers[()]


def _paths(tensors: Sequence[Tensor]) -> Iterator[tuple[str, ...]]:
    """A tensor that tells no module lies where both of its neighbours do."""
    told = [tuple(t.module.split(".")[:_MAX_DEPTH]) if t.module else () for t in tensors]
    for before, after in zip(_filled(told), reversed(_filled(told[::-1])), strict=True):
        shared = itertools.takewhile(lambda p: p[0] == p[1], zip(before, after, strict=False))
        yield tuple(name for name, _ in shared)


def _filled(paths: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    last: tuple[str, ...] = ()
    return [last := own or last for own in paths]


def _by_structure(tensors: Sequence[Tensor]) -> Iterator[LayerInfo | Tensor]:
    numbers: dict[Hashable, int] = {}
    forms = tuple(numbers.setdefault(_form(tensor), len(numbers)) for tensor in tensors)
    if not (cuts := _block_starts(forms)):
        yield from tensors
        return
    yield from _part("start", tensors[: cuts[0]])
    for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
        yield from _part(f"block {number}", tensors[start:stop])
    yield from _part("end", tensors[cuts[-1] :])


def _part(name: str, tensors: Sequence[Tensor]) -> list[LayerInfo]:
    return [LayerInfo("", name, list(tensors))] if tensors else []


def _block_starts(forms: tuple[int, ...]) -> list[int]:
    """Where to cut, so that copies of one block cover the most. The last cut ends a block.

    >>> _block_starts((9, 1, 2, 1, 3, 1, 2, 1, 3, 1, 2, 1, 3, 8))
    [1, 5, 9, 13]
    """
    places: defaultdict[int, list[int]] = defaultdict(list)
    for at, form in enumerate(forms):
        places[form].append(at)
    best: list[int] = []
    most = 0
    # A form that stands once in each block is among the rarest that repeat.
    for cuts in sorted((cuts for cuts in places.values() if cuts[1:]), key=len)[:_ANCHORS]:
        spans = list(itertools.pairwise(cuts))
        ((block, count),) = Counter(forms[start:stop] for start, stop in spans).most_common(1)
        start, stop = next(span for span in spans if forms[slice(*span)] == block)
        early = 0  # how far before the cuts the likeness starts
        while early < cuts[0] and forms[start - early - 1] == forms[stop - early - 1]:
            early += 1
        cuts = [cut - early for cut in cuts]
        last = cuts[-1] + len(block)
        if forms[cuts[-1] : last] == forms[start - early : stop - early]:
            cuts, count = [*cuts, last], count + 1
        if count > 1 and len(block) >= _SHORTEST_BLOCK and count * len(block) > most:
            best, most = cuts, count * len(block)
    return best


def _tidy(layer: LayerInfo, traits: Traits) -> None:
    """Join a layer with its only member, dissolve small ones, and fold those that repeat."""
    while len(layer.members) == 1 and isinstance(only := layer.members[0], LayerInfo):
        layer.name = (layer.name if layer.path else "") + only.path.removeprefix(layer.path)
        layer.path, layer.members = only.path, only.members
    members: list[LayerInfo | Tensor] = []
    firsts: dict[Hashable, LayerInfo] = {}
    for member in layer.members:
        if isinstance(member, Tensor):
            members.append(member)
            continue
        _tidy(member, traits)
        stem, tensors = member.name.rstrip("0123456789"), list(member.tensors())
        if stem != member.name:
            form = stem, *((_form(tensor), traits(tensor)) for tensor in tensors)
            first = firsts.setdefault(form, member)
            (members if first is member else first.repeats).append(member)
        else:
            members += tensors if member.path and len(tensors) <= _INLINE else [member]
    layer.members = members
