"""Rewrite the table and the chart of docs/performance.md from the saved results."""

import sys

from graphshard.format.files import atomic_together
from tools.bench import chart, results, table
from tools.bench.__main__ import all_rows

PAGE = results.ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
START, END = "<!-- written by tools.bench.publish -->\n", "<!-- end -->\n"


def main() -> None:
    rows, saved = all_rows(), results.load(results.SAVED)
    if missing := [row.name for row in rows if row.name not in saved]:
        sys.exit(f"first run: python -m tools.bench {' '.join(missing)}")
    settings = {saved[row.name].setting for row in rows}
    if len(settings) > 1:
        sys.exit(f"the rows were measured in different settings: {'; '.join(sorted(settings))}")
    comparisons = [each for row in rows for each in results.compare(row, saved[row.name])]
    rounds = sorted({len(each.subject.seconds) for each in comparisons})
    counted = f"{rounds[0]} to {rounds[-1]}" if len(rounds) > 1 else rounds[0]
    section = (
        f"![Speed-ups against their targets]({CHART.name})\n\n"
        f"{table.markdown(comparisons)}\n"
        f"From `make bench`. Times are medians of {counted} rounds, with their quartiles.\n"
        f"Measured on {settings.pop()}.\n"
    )
    before, rest = PAGE.read_text("utf-8").split(START)
    _, after = rest.split(END)
    with atomic_together([CHART, PAGE]) as (picture, page):
        chart.draw(comparisons, picture)
        page.write_text(f"{before}{START}\n{section}\n{END}{after}", "utf-8")


if __name__ == "__main__":
    main()
