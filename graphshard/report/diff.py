"""The difference between two graphs, whatever their generated names and the order of nodes."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphshard.format.files import PathLike
from graphshard.report.align import align, canonical_order
from graphshard.report.statements import Statement, Use, read_statements

CONTEXT_LINES = 2
# A statement before and after; None where it is added or removed.
Row = tuple[Statement | None, Statement | None]


@dataclass(frozen=True)
class GraphDiff:
    """True if the graphs differ. `text` is in the style of a unified diff, a statement a line."""

    text: str
    added: int
    removed: int
    changed: int

    def __bool__(self) -> bool:
        return bool(self.text)

    def __str__(self) -> str:
        return self.text


def diff(a: PathLike, b: PathLike, *, keep_names: Container[str] | None = None) -> GraphDiff:
    """Compare two models: plain, sharded or dumped `.onnx` files, or `.onnxtxt` text.

    Only the names of inputs and outputs count. The text uses the names of `b`; with `keep_names`
    it numbers all others, so that it stays the same when generated names change.
    """
    old, new = (canonical_order(read_statements(Path(path))) for path in (a, b))
    partner = align(old, new)
    rows = list(_rows(old, new, partner))
    differing = {at: row for at, row in enumerate(rows) if not _same(*row, partner)}
    printer = _Printer(set(old), partner, keep_names)
    near = range(-CONTEXT_LINES, CONTEXT_LINES + 1)
    shown = {at + step for at in differing for step in near if 0 <= at + step < len(rows)}
    lines = []
    for at in sorted(shown):
        if at - 1 not in shown:
            lines.append("@@")
        signs = "-+" if at in differing else ["", " "]
        sides = zip(signs, rows[at], strict=True)
        lines += [sign + printer.line(statement) for sign, statement in sides if sign and statement]
    kinds = Counter((bool(before), bool(after)) for before, after in differing.values())
    text = "".join(f"{line}\n" for line in lines)
    return GraphDiff(text, kinds[False, True], kinds[True, False], kinds[True, True])


def _rows(
    old: Sequence[Statement], new: Sequence[Statement], partner: Mapping[Statement, Statement]
) -> Iterator[Row]:
    """The new graph's order, with each removed statement before the one that followed it."""
    removed_before: dict[Statement, list[Statement]] = {}
    removed: list[Statement] = []
    for statement in old:
        if statement in partner:
            removed_before[partner[statement]], removed = removed, []
        else:
            removed.append(statement)
    for statement in new:
        yield from ((gone, None) for gone in removed_before.get(statement, []))
        yield partner.get(statement), statement
    yield from ((gone, None) for gone in removed)


def _same(
    old: Statement | None, new: Statement | None, partner: Mapping[Statement, Statement]
) -> bool:
    if not (old and new):
        return False
    operands = [use and (partner.get(use.statement), use.result) for use in old.operands]
    return (
        (old.label, old.types, old.notes, old.returns)
        == (new.label, new.types, new.notes, new.returns)
        and list(map(bool, old.names)) == list(map(bool, new.names))
        and operands == new.operands
        and (old.owner and partner.get(old.owner)) is new.owner
    )


class _Printer:
    """Gives a value one name on both sides, and no two values the same."""

    def __init__(
        self,
        old: Container[Statement],
        partner: Mapping[Statement, Statement],
        keep_names: Container[str] | None,
    ) -> None:
        self.old, self.partner, self.keep_names = old, partner, keep_names
        self.names: dict[Use, str] = {}
        self.counts: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def name(self, use: Use | None) -> str:
        if not use or not use.statement.names[use.result]:
            return "_"
        newer = self.partner.get(use.statement) if use.statement in self.old else None
        if newer and any(newer.names[use.result : use.result + 1]):
            use = Use(newer, use.result)
        if use not in self.names:
            statement, name = use.statement, use.statement.names[use.result]
            if self.keep_names is None or name in self.keep_names or statement.public:
                count = next(self.counts[name])
                self.names[use] = name if count == 1 else f"{name}#{count}"
            else:
                stem = "%" + statement.op.split()[0].rpartition(".")[2].lower()
                self.names[use] = f"{stem}{next(self.counts[stem])}"
        return self.names[use]

    def line(self, statement: Statement) -> str:
        results = ", ".join(
            self.name(Use(statement, at)) + (declared and f": {declared}")
            for at, declared in enumerate(statement.types)
        )
        operands = list(map(self.name, statement.operands))
        if statement.is_node:
            stop = len(operands)
            for subgraph, count in reversed(statement.returns):
                start = stop - count
                operands[start:stop] = [f"{subgraph} -> ({', '.join(operands[start:stop])})"]
                stop = start
            attributes = statement.detail and f"<{statement.detail}>"
            text = f"{statement.op}{attributes}({', '.join(operands)})"
        elif results:
            text = f"{statement.op} {statement.detail}".strip()
        else:
            text = f"{statement.op} = {''.join(operands)}{statement.detail}"
        scope = statement.scope and f"[{statement.scope}] "
        notes = statement.notes and f"  # {statement.notes}"
        return scope + (results and f"{results} = ") + text + notes
