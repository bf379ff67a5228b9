"""Users' rules for their own ops."""

import re
import runpy
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import overload

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.graph.facts import shape_of
from graphshard.graph.op import NoRule, Op
from graphshard.rules.labels import Dim, dims, trailing
from graphshard.rules.result_sizes import sized_rule
from graphshard.rules.rule import RULES, Rule, RuleFunction, rule

_TENSOR = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"{_TENSOR}(,{_TENSOR})*->{_TENSOR}(,{_TENSOR})*")
_USERS_RULES: dict[RuleFunction, str | None] = {}  # with its equation, if it has one


@overload
def register_rule(op: str) -> Callable[[RuleFunction], RuleFunction]: ...
@overload
def register_rule(op: str, equation: str, *, reduced: str = "", whole: str = "") -> None: ...
def register_rule(
    op: str, equation: str | None = None, *, reduced: str = "", whole: str = ""
) -> Callable[[RuleFunction], RuleFunction] | None:
    """Say how the dimensions of an op, named `domain.Type`, correspond (docs/operators.md).

    Give an `equation` as for einsum, such as `...k,kj->...j`. A letter that the result lacks is
    never split, unless it is `reduced`: the results of its shards then add up. A letter in `whole`
    is never split. With no equation, this decorates a function from a node to its `Rule`.
    """
    if not isinstance(op, str) or len(op.split()) != 1:
        raise InputError(f"bad op name {op!r}: write DOMAIN.TYPE, as in com.example.Scale")

    def register(function: RuleFunction) -> RuleFunction:
        checked = partial(_checked, op, function)
        _USERS_RULES[checked] = equation and f"{equation}, reduced {reduced}, whole {whole}"
        # ONNX infers the sizes of its own ops.
        (sized_rule if "." in op else rule)(op)(checked)
        return function

    if equation is None:
        return register
    register(_from_equation("".join(equation.split()), reduced, whole))
    return None


def has_users_rule(op: str) -> bool:
    """Such a rule holds for every node of its op."""
    return RULES.get(op) in _USERS_RULES


def users_equations() -> dict[str, str | None]:
    """By op, the equation of each rule that is registered, or None for a function."""
    return {op: _USERS_RULES[RULES[op]] for op in sorted(RULES) if has_users_rule(op)}


def load_rules(path: PathLike) -> None:
    """Run a Python file that calls `register_rule`."""
    try:
        runpy.run_path(str(path))
    except Exception as error:
        raise InputError(
            f"cannot load the rules in {path}: {_describe(error, str(path))}"
        ) from error


def _describe(error: Exception, file: str) -> str:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
    ]
    line = f"line {frames[-1].lineno}: " if frames else ""
    return f"{line}{type(error).__name__}: {error}"


def _checked(name: str, function: RuleFunction, op: Op) -> Rule:
    try:
        described = function(op)
    except (NoRule, InputError):
        raise
    except Exception as error:
        raise InputError(
            f"the rule of {name} fails on node {op.node.name!r}: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(described, Rule):
        raise InputError(f"the rule of {name} returns {described!r}, not a graphshard.Rule")
    for values, table in (op.inputs, described.operands), (op.outputs, described.results):
        for value, labels in zip(values, table, strict=False):
            shape = shape_of(value) if value else None
            if value and labels is not None and shape is not None and len(shape) != len(labels):
                raise NoRule(
                    f"its rule gives {value.name!r} {len(labels)} dimensions, not {len(shape)}"
                )
    return described


def _from_equation(equation: str, reduced: str, whole: str) -> RuleFunction:
    if not _EQUATION.fullmatch(equation):
        raise InputError(f"bad equation {equation!r}: write it as for einsum, as in ...k,kj->...j")
    left, right = equation.split("->")
    if stray := set(reduced + whole).difference(left):
        raise InputError(f"no operand of {equation!r} has the letter {min(stray)!r}")
    if kept := set(reduced).intersection(right):
        raise InputError(f"{min(kept)!r} is reduced, but a result of {equation!r} has it")
    operands, results = left.split(","), right.split(",")

    def describe(op: Op) -> Rule:
        spans = [
            max(op.rank(at) - len(text) + len("..."), 0) if "..." in text and op.has(at) else 0
            for at, text in enumerate(operands)
        ]
        batch = dims(max(spans))
        return Rule(
            [_labels(t, trailing(batch, span)) for t, span in zip(operands, spans, strict=True)],
            [_labels(text, batch) for text in results],
            reduced=reduced,
            whole=whole,
            flops=2 if reduced and len(operands) > 1 else None,
        )

    return describe


def _labels(text: str, batch: Sequence[Dim]) -> list[Dim]:
    before, dots, after = text.partition("...")
    return [*before, *(batch if dots else ()), *after]
