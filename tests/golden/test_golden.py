"""Each PASS/NAME.onnxtxt against PASS/NAME.diff. `make golden` rewrites the diffs."""

import json
import re
from pathlib import Path

import pytest

from graphshard.passes.pipeline import PASSES
from graphshard.passes.training.pipeline import TRAINING_PASSES
from graphshard.testing import assert_golden

GRAPHS = sorted(Path(__file__).parent.glob("*/*.onnxtxt"))


@pytest.mark.parametrize("graph", GRAPHS, ids=lambda graph: f"{graph.parent.name}/{graph.stem}")
def test_golden(graph):
    header = dict(re.findall(r"^# (\w+): (.*)$", graph.read_text(encoding="utf-8"), re.MULTILINE))
    lists = {key: header[key].split() for key in header.keys() & {"shard", "weights"}}
    switches = header.keys() & {"train", "amp", "zero", "recompute"}
    literals = {key: json.loads(header[key]) for key in switches}
    options = header | lists | literals
    assert_golden(graph, graph.parent.name, expected=graph.with_suffix(".diff"), **options)


def test_every_pass_has_a_graph():
    names = {each.name for each in (*PASSES, *TRAINING_PASSES)}
    changing = names - {"trace_causes"}  # see tests/report/test_why.py
    assert {graph.parent.name for graph in GRAPHS} == changing
