"""Write the last section of docs/operators.md from the sweep: `python -m tools.operators`."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import onnx
import onnxruntime

from graphshard.format.files import atomic
from tests.sweep import PARTIAL, Outcome, case_files, sweep

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
HEADING = "## ONNX's ops\n"
INTRODUCTION = """
Written by `python -m tools.operators`, from the {cases:,} single-node cases of onnx {onnx} that
have a tensor to split and that stock onnxruntime {runtime} runs. Each dimension of each input is
split over 2 ranks with symbolic sizes and over 3 ranks with static ones, and each input also
arrives as a partial sum. The unrolled result is compared with stock onnxruntime's: {runs:,} runs,
{wrong} wrong. For random ops, only shapes are compared here.

**{sharding} of {ops} op types shard on some dimension.** The table lists, for each input, the
dimensions whose split ran without a gather in at least one case, and those that were always
gathered. The cases are small, so a dimension of size 1, or an input that holds axes or a shape,
shows as gathered.

| op | split without a gather | always gathered | keeps a partial sum |
|---|---|---|---|
"""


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
    return {o.op for o in outcomes if o.op and o.split != PARTIAL and not (o.gathered or o.error)}


def _spell(found: set[tuple[str, int | str]]) -> str:
    dims = defaultdict(list)
    for operand, dim in sorted(pair for pair in found if pair[1] != PARTIAL):
        dims[operand].append(str(dim))
    return "; ".join(f"`{operand}` {', '.join(numbers)}" for operand, numbers in dims.items())


def section(outcomes: list[Outcome]) -> str:
    by_op = defaultdict(list)
    for outcome in outcomes:
        if outcome.op:
            by_op[outcome.op].append(outcome)
    text = INTRODUCTION.format(
        cases=len({outcome.case for outcome in outcomes}),
        runtime=onnxruntime.__version__,
        onnx=onnx.__version__,
        runs=len(outcomes),
        wrong=sum(bool(outcome.error) for outcome in outcomes),
        sharding=len(sharding_ops(outcomes)),
        ops=len(by_op),
    )
    for op, own in sorted(by_op.items()):
        kept = splits(own, gathered=False)
        lost = splits(own, gathered=True) - kept
        partial = ", ".join(sorted(f"`{name}`" for name, split in kept if split == PARTIAL))
        text += f"| {op} | {_spell(kept)} | {_spell(lost)} | {partial} |\n"
    return text


def main() -> int:
    outcomes = sweep_single_ops()
    before = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    with atomic(PAGE) as file:
        file.write_text(before + HEADING + section(outcomes), encoding="utf-8")
    wrong = [outcome for outcome in outcomes if outcome.error]
    print(*wrong, f"{len(outcomes):,} runs, {len(wrong)} wrong", sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    raise SystemExit(main())
