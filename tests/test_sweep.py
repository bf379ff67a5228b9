"""No split of ONNX's own node cases gives a wrong result."""

import pytest

from tests.sweep import case_files
from tools.operators import sharding_ops, sweep_all, sweep_single_ops

pytestmark = pytest.mark.full


def test_single_ops():
    outcomes = sweep_single_ops()
    assert [outcome for outcome in outcomes if outcome.error] == []
    assert len(sharding_ops(outcomes)) >= 150


def test_a_sample_of_the_ops_written_out_as_graphs():
    """`python -m tests.sweep Expanded` runs them all."""
    outcomes = sweep_all(case_files()["Expanded"][::40])
    assert len(outcomes) > 100
    assert [outcome for outcome in outcomes if outcome.error] == []
