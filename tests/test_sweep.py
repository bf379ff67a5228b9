"""No split of ONNX's own node cases gives a wrong result."""

import pytest

from tests.sweep import case_files
from tools.operators import sharding_ops, sweep_all

pytestmark = pytest.mark.full


def test_single_ops():
    files = dict(case_files())
    del files["Expanded"]
    outcomes = sweep_all(path for paths in files.values() for path in paths)
    assert [outcome for outcome in outcomes if outcome.error] == []
    assert len(sharding_ops(outcomes)) >= 150


def test_a_sample_of_the_ops_written_out_as_graphs():
    """`python -m tests.sweep Expanded` runs them all."""
    outcomes = sweep_all(case_files()["Expanded"][::20])
    assert len(outcomes) > 200
    assert [outcome for outcome in outcomes if outcome.error] == []
