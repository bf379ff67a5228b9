"""Why each of the original model's values lies as it does, as JSON in the model's metadata."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

KEY = "graphshard.causes"


class Why(StrEnum):
    # Where a chain of causes starts. `detail` is the entry, or what the strategy splits.
    ENTRY = auto()
    ANNOTATION = auto()
    STRATEGY = auto()
    # The node makes the value from the value of `after`,
    MADE = auto()
    # or reduces a split dimension of that,
    SUMMED = auto()
    # or first has that gathered or reduced. `detail` is the reason of a fallback.
    GATHERED = auto()
    REDUCED = auto()
    # The node reads the value, to make the value of `after`, or beside it.
    FEEDS = auto()
    MEETS = auto()
    # The node needs the value whole, or in another form than its other uses do.
    NEEDED = auto()
    SHARED = auto()


@dataclass(eq=False, slots=True)
class Cause:
    """Why a value is split, partial or whole along one mesh axis."""

    why: Why
    value: str
    node: str = ""
    op: str = ""
    detail: str = ""
    after: Cause | None = None

    def chain(self, until: Callable[[Cause], bool] = lambda cause: False) -> list[Cause]:
        """This cause and those behind it."""
        found: list[Cause] = []
        cause: Cause | None = self
        while cause and not until(cause):
            found.append(cause)
            cause = cause.after
        return found


class Move(NamedTuple):
    """A use that takes communication. Without a node, the value is one of the model's outputs."""

    node: str
    op: str
    spec: str
    reason: str


@dataclass(eq=False)
class Tensor:
    """An input, weight, constant or result, with the spec in which it reaches its uses."""

    name: str
    role: str
    spec: str
    # The axes over which it is split or partial. It is whole along the others.
    split: list[str]
    partial: list[str]
    node: str = ""
    op: str = ""
    module: str = ""
    # Torch's names for it, or the name of the packed value that it is a part of.
    aliases: list[str] = field(default_factory=list)
    transposed: list[str] = field(default_factory=list)  # the aliases that it is the transpose of
    causes: dict[str, Cause] = field(default_factory=dict)
    moves: list[Move] = field(default_factory=list)


@dataclass
class Causes:
    """Tensors stand in the order of their first use. `folded` names the model's other values."""

    tensors: list[Tensor]
    folded: list[str]

    def to_json(self) -> str:
        texts: defaultdict[str, int] = defaultdict(itertools.count().__next__)
        numbers: dict[Cause | None, int | None] = {None: None}
        rows: list[list[int | None]] = []

        def intern(*strings: str) -> list[int]:
            return list(map(texts.__getitem__, strings))

        def number(last: Cause) -> int | None:
            for c in reversed(last.chain(until=numbers.__contains__)):
                numbers[c] = len(rows)
                rows.append([numbers[c.after], *intern(c.why, c.value, c.node, c.op, c.detail)])
            return numbers[last]

        tensors = [
            [
                intern(t.name, t.role, t.spec, t.node, t.op, t.module),
                intern(*t.split),
                intern(*t.partial),
                intern(*t.aliases),
                intern(*t.transposed),
                {axis: number(cause) for axis, cause in t.causes.items()},
                [intern(*move) for move in t.moves],
            ]
            for t in self.tensors
        ]
        document = {"tensors": tensors, "causes": rows, "folded": self.folded, "texts": list(texts)}
        return json.dumps(document, ensure_ascii=False, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Causes:
        """Raises LookupError, TypeError or ValueError if damaged."""
        document = json.loads(text)

        def look_up(numbers: list[int]) -> list[str]:
            return [str(document["texts"][number]) for number in numbers]

        causes: list[Cause] = []
        for after, *numbers in document["causes"]:
            why, value, node, op, detail = look_up(numbers)
            earlier = None if after is None else causes[after]
            causes.append(Cause(Why(why), value, node, op, detail, earlier))
        tensors = []
        for numbers, split, partial, aliases, transposed, by_axis, moves in document["tensors"]:
            name, role, spec, node, op, module = look_up(numbers)
            tensor = Tensor(name, role, spec, look_up(split), look_up(partial), node, op, module)
            tensor.aliases, tensor.transposed = look_up(aliases), look_up(transposed)
            tensor.causes = {axis: causes[at] for axis, at in dict(by_axis).items()}
            tensor.moves = [Move(*look_up(move)) for move in moves]
            tensors.append(tensor)
        return cls(tensors, list(map(str, document["folded"])))
