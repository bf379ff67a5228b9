"""Write the last section of docs/operators.md from the sweep: `python -m tools.operators`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import onnx
import onnxruntime

from graphshard.format.files import atomic
from graphshard.rules.rule import RULES
from tests.sweep import PARTIAL, Outcome, case_files, cases_left_out, sweep

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
HEADING = "## ONNX's ops\n"
INTRODUCTION = """
Written by `python -m tools.operators`, from the single-node cases of onnx {onnx}, on
onnxruntime {runtime}. Each dimension of each input is split over 2 ranks with symbolic sizes and
over 3 ranks with static ones, and each input also arrives as a partial sum. The unrolled model
runs with onnxruntime's optimizer on and off, and is compared with the original. For random ops,
only shapes are compared here.

**{cases:,} of {all_cases:,} cases are used. Of their {splits:,} splits, {right:,} are right,
{wrong} wrong and {skipped} skipped.**

| left out | because |
|---|---|
{left_out}

No case tries these ops, which have a rule: {untried_rules}.

Nor these, which have none: {untried_others}.

**{sharding} of the {ops} op types that are tried shard on some dimension.** The table lists, for
each input, the dimensions whose split ran without a gather in at least one case, and those that
were always gathered. The cases are small, so a dimension of size 1, or an input that holds axes or
a shape, shows as gathered.

| op | split without a gather | always gathered | keeps a partial sum |
|---|---|---|---|
"""
_WITHOUT_RULES = {"Constant", "If", "Loop", "Scan", "Shape", "Size"}  # the passes know these


def outcomes_of(path: Path) -> list[Outcome]:
    return list(sweep(path))


def sweep_all(paths: Iterable[Path]) -> list[Outcome]:
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        return [outcome for found in pool.map(outcomes_of, paths, chunksize=4) for outcome in found]


def sweep_single_ops() -> list[Outcome]:
    files = case_files().items()
    return sweep_all(path for op, paths in files if op != "Expanded" for path in paths)


def splits(outcomes: Iterable[Outcome], *, gathered: bool) -> set[tuple[str, int | str]]:
    return {(o.operand, o.split) for o in outcomes if not o.error and o.gathered == gathered}


def sharding_ops(outcomes: Iterable[Outcome]) -> set[str]:
    kept = (o for o in outcomes if not (o.gathered or o.error or o.skipped))
    return {o.op for o in kept if o.op and o.split != PARTIAL}


def _spell(found: set[tuple[str, int | str]]) -> str:
    dims = defaultdict(list)
    for operand, dim in sorted(pair for pair in found if pair[1] != PARTIAL):
        dims[operand].append(str(dim))
    return "; ".join(f"`{operand}` {', '.join(numbers)}" for operand, numbers in dims.items())


def rows(outcomes: Iterable[Outcome]) -> dict[str, str]:
    """The table's line for each op."""
    by_op = defaultdict(list)
    for outcome in outcomes:
        if outcome.op and not outcome.skipped:
            by_op[outcome.op].append(outcome)
    lines = {}
    for op, own in sorted(by_op.items()):
        kept = splits(own, gathered=False)
        lost = splits(own, gathered=True) - kept
        partial = ", ".join(sorted(f"`{name}`" for name, split in kept if split == PARTIAL))
        lines[op] = f"| {op} | {_spell(kept)} | {_spell(lost)} | {partial} |\n"
    return lines


def section(outcomes: list[Outcome]) -> str:
    table, unused = rows(outcomes), cases_left_out()
    cases = len({outcome.case for outcome in outcomes})
    skipped = Counter(outcome.skipped for outcome in outcomes if outcome.skipped)
    wrong = sum(bool(outcome.error) for outcome in outcomes)
    standard = {s.name for s in onnx.defs.get_all_schemas() if not s.domain and not s.deprecated}
    untried = standard - table.keys() - _WITHOUT_RULES
    return INTRODUCTION.format(
        onnx=onnx.__version__.rpartition(".")[0],
        runtime=onnxruntime.__version__.rpartition(".")[0],
        cases=cases,
        all_cases=cases + unused.total(),
        splits=len(outcomes),
        right=len(outcomes) - wrong - skipped.total(),
        wrong=wrong,
        skipped=skipped.total(),
        left_out="\n".join(
            f"| {count:,} {noun}{'s' * (count > 1)} | {cause} |"
            for noun, causes in (("case", unused), ("split", skipped))
            for cause, count in sorted(causes.items())
        ),
        untried_rules=", ".join(sorted(untried & RULES.keys())),
        untried_others=", ".join(sorted(untried - RULES.keys())),
        sharding=len(sharding_ops(outcomes)),
        ops=len(table),
    ) + "".join(table.values())


def main() -> int:
    outcomes = sweep_single_ops()
    before = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    with atomic(PAGE) as file:
        file.write_text(before + HEADING + section(outcomes), encoding="utf-8")
    wrong = [outcome for outcome in outcomes if outcome.error]
    print(*wrong, f"{len(outcomes):,} splits, {len(wrong)} wrong", sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    raise SystemExit(main())
