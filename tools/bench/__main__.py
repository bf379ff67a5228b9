"""Time graphshard against its peers. docs/performance.md gives the method."""

import argparse
import os
import sys
from fnmatch import fnmatch
from importlib import import_module

from graphshard.runtime.launch.cores import available_cores
from tools.bench import results, table
from tools.bench.measure import measure
from tools.bench.row import BenchError, Row
from tools.bench.workspace import Workspace

# Each of these modules has a list of ROWS.
FAMILIES = [
    "decoding",
    "inference",
    "recomputing",
    "rewriting",
    "serving",
    "training",
]
CORES = 2


def all_rows() -> list[Row]:
    return [row for name in FAMILIES for row in import_module(f"tools.bench.{name}").ROWS]


def parse(rows: list[Row]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m tools.bench",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {row.name:20}{row.title}" for row in rows),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="names or globs; by default, all")
    add("--rounds", type=int, help="turns for each contender; by default, the row's own number")
    add("--against", metavar="TEXT", help="only the peers with TEXT in their name; saves nothing")
    add("--reuse", action="store_true", help="keep the models that an earlier command sharded")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for pattern in options.rows:
        if not any(fnmatch(row.name, pattern) for row in rows):
            parser.error(f"no row is called {pattern}: --help lists them")
    patterns = options.rows or ["*"]
    options.rows = [row for row in rows if any(fnmatch(row.name, each) for each in patterns)]
    if options.against:
        options.rows = [row for row in options.rows if named(row, options.against)]
        if not options.rows:
            parser.error(f"none of these rows has a peer with {options.against!r} in its name")
    return options


def named(row: Row, text: str) -> set[str]:
    """The contenders of the targets whose peer has `text` in its name."""
    targets = [target for target in row.targets if text.lower() in target.peer.lower()]
    return {name for target in targets for name in (target.subject, target.peer)}


def run(row: Row, workspace: Workspace, options: argparse.Namespace) -> None:
    print(f"{row.name}: {row.title}", flush=True)
    contenders = row.prepare(workspace)
    if options.against:
        contenders = {n: each for n, each in contenders.items() if n in named(row, options.against)}
    result = measure(row, contenders, options.rounds or row.rounds)
    for name, figures in result.figures.items():
        time = table.amount(figures, "time")
        peak, grown = (table.amount(figures, m) for m in ("peak memory", "activation memory"))
        print(f"  {name:28}{time:>28}   peak {peak}, {grown} above the loaded state")
    if result.error is not None:
        print(f"  outputs agree to {result.error:.1e} of the largest value")
    for comparison in results.compare(row, result):
        print(f"  {table.sentence(comparison)}", flush=True)
    if not options.against:
        results.merge(results.SAVED, {row.name: result})


def main() -> None:
    options = parse(all_rows())
    cores = available_cores()[:CORES]
    if len(cores) < CORES:
        sys.exit(f"the benchmark needs {CORES} cores")
    os.sched_setaffinity(0, [core[0] for core in cores])  # every contender inherits it
    workspace, failed = Workspace(results.SAVED.parent, options.reuse), []
    for row in options.rows:
        try:
            run(row, workspace, options)
        except BenchError as error:
            print(f"  {error}", file=sys.stderr)
            failed.append(row.name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
