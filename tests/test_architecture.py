"""The code against what docs/architecture.md says of it."""

import ast
import pkgutil
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

import graphshard
from graphshard.passes.pipeline import PASSES
from graphshard.passes.training.pipeline import TRAINING_PASSES

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")


def rows_under(header):
    """The cells of each table that has this header."""
    tables = re.findall(rf"^{re.escape(header)}\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    assert tables
    return [[row.strip("| ").split(" | ") for row in table.splitlines()] for table in tables]


def test_a_class_name_has_one_meaning():
    homes, root = defaultdict(list), Path(graphshard.__file__).parent
    for file in {*root.rglob("*.py"), *(root / "passes").rglob("*.py")}:
        for node in ast.parse(file.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(file.relative_to(root).as_posix())
    assert {"Mesh", "Pass"} <= homes.keys()
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


@pytest.mark.parametrize(
    "row", rows_under("| word | meaning | in the code |")[0], ids=lambda r: r[0]
)
def test_a_word_of_the_glossary_is_the_codes(row):
    word, _, name = row
    pkgutil.resolve_name("graphshard." + name.strip("`"))
    assert word.replace(" ", "") in name.rpartition(".")[2].replace("_", "").lower()


def test_the_passes_are_listed_in_their_order():
    shared, added = ([name.strip("`") for name, _ in t] for t in rows_under("| pass | does |"))
    assert shared == [each.name for each in PASSES]
    assert added == [each.name for each in TRAINING_PASSES if each not in PASSES]


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("graphshard", cache_dir=None)
    modules = graph.modules - {"graphshard"}  # it imports its names on first use
    imports = {each: graph.find_modules_directly_imported_by(each) for each in modules}
    assert "graphshard.passes.manager" in TopologicalSorter(imports).static_order()
