"""Which statement of one graph is which of another.

Pairs spread from the inputs and outputs to their neighbours, always on the strongest evidence
left. So the statements around a change are paired all the same, and the change stays small.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence

from graphshard.report.statements import Statement

Key = Callable[[Statement], Hashable]
# Statements, each with its place relative to something already paired.
Candidates = Iterable[tuple[Hashable, Statement]]


def canonical_order(statements: Sequence[Statement]) -> list[Statement]:
    """Operands before their uses, in an order that owes nothing to the file's."""
    above = _fingerprints_above(_depth_first(statements))
    used = {source for statement in statements for source in statement.sources}

    def place(root: Statement) -> tuple[object, ...]:
        """Facts, unused inputs, outputs, then whatever else nothing reads."""
        kind = not root.public, bool(root.operands), bool(root.names)
        return kind, root.label, above[root], root.types, root.notes

    roots = [statement for statement in statements if statement not in used]
    return _depth_first([*sorted(roots, key=place), *statements])


def align(old: Sequence[Statement], new: Sequence[Statement]) -> dict[Statement, Statement]:
    """The partner of each paired statement, on either side. Both are in canonical order."""
    return _Aligner(old, new).run()


class _Aligner:
    def __init__(self, old: Sequence[Statement], new: Sequence[Statement]) -> None:
        self.sides = old, new
        self.partner: dict[Statement, Statement] = {}
        self.uses: defaultdict[Statement, list[tuple[int, Statement]]] = defaultdict(list)
        for statement in (*old, *new):
            for position, use in enumerate(statement.operands):
                if use:
                    self.uses[use.statement].append((position, statement))
        above = _fingerprints_above([*old, *new])
        below: dict[Statement, bytes] = {}
        for statement in reversed([*old, *new]):
            users = sorted((at, below.get(user, b"")) for at, user in self.uses[statement])
            below[statement] = _fingerprint(statement.label, users)
        self.evidence: list[Key] = [
            lambda s: (above[s], below[s], *s.types, s.notes),
            lambda s: above[s] if s.is_node else (above[s], below[s]),
            below.__getitem__,
            lambda s: s.label,
            lambda s: (s.scope, s.op, *s.names),  # a hint, where structure leaves a choice
            lambda s: (s.scope, s.op),
            lambda s: (s.scope, s.is_node, *s.names),
            lambda s: (s.scope, s.is_node),
        ]
        self.waiting: list[deque[tuple[Statement, Statement]]] = [deque() for _ in self.evidence]

    def run(self) -> dict[Statement, Statement]:
        old, new = ([(None, s) for s in side if s.public] for side in self.sides)
        self.pair(old, new, lambda s: (s.scope, s.op), guess=True)
        *specific, _ = self.evidence
        for level, key in enumerate(specific):
            self.spread(level)
            self.pair_anywhere(key, guess=level == 0)
            self.spread(level)
        self.pair_anywhere(lambda s: s.label, guess=True)
        self.spread(len(specific))
        return self.partner

    def spread(self, weakest: int) -> None:
        levels = range(weakest + 1)
        while (level := next((each for each in levels if self.waiting[each]), None)) is not None:
            old, new = map(self.neighbours, self.waiting[level].popleft())
            self.pair(old, new, self.evidence[level], guess=level == 0)

    def neighbours(self, statement: Statement) -> Candidates:
        operands = [(-1 - at, use.statement) for at, use in enumerate(statement.operands) if use]
        return [*operands, *self.uses[statement]]

    def pair_anywhere(self, key: Key, guess: bool) -> None:
        old, new = ([(None, statement) for statement in side] for side in self.sides)
        self.pair(old, new, key, guess)

    def pair(self, old: Candidates, new: Candidates, key: Key, guess: bool) -> None:
        """Pair those that agree in place and key: if several do, only when told to guess."""
        groups: defaultdict[Hashable, tuple[list[Statement], ...]] = defaultdict(lambda: ([], []))
        for side, candidates in enumerate([old, new]):
            for place, statement in candidates:
                if statement not in self.partner:
                    groups[place, key(statement)][side].append(statement)
        for olds, news in groups.values():
            if guess or len(olds) == len(news) == 1:
                for one, other in zip(olds, news, strict=False):
                    if one not in self.partner and other not in self.partner:
                        self.partner[one], self.partner[other] = other, one
                        for queue in self.waiting:
                            queue.append((one, other))


def _depth_first(roots: Iterable[Statement]) -> list[Statement]:
    order: list[Statement] = []
    seen: set[Statement] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        statement, ready = stack.pop()
        if ready:
            order.append(statement)
        elif statement not in seen:
            seen.add(statement)
            stack.append((statement, True))
            # Constants last, so that they stand just before their first use.
            sources = sorted(statement.sources, key=lambda source: not source.operands)
            stack += [(source, False) for source in reversed(sources)]
    return order


def _fingerprints_above(ordered: Iterable[Statement]) -> dict[Statement, bytes]:
    """Equal for statements that compute the same from the same."""
    above: dict[Statement, bytes] = {}
    for statement in ordered:
        operands = [use and (above.get(use.statement), use.result) for use in statement.operands]
        above[statement] = _fingerprint(statement.label, operands)
    return above


def _fingerprint(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).digest()
