"""No split of ONNX's own node cases gives a wrong result."""

from random import Random

import numpy as np
import onnx
import pytest

from tests.harness import check_on_ranks, make_model, run_stock
from tests.sweep import EMPTY, case_files, is_random, read_case, sweep, variant
from tools.operators import HEADING, PAGE, rows, section, sharding_ops, sweep_all, sweep_single_ops

JOINED_OPSET = 25


@pytest.mark.full
def test_single_ops():
    outcomes = sweep_single_ops()
    assert [outcome for outcome in outcomes if outcome.error] == []
    assert len(sharding_ops(outcomes)) >= 150
    written = PAGE.read_text(encoding="utf-8").partition(HEADING)[2]
    assert written == section(outcomes), "run `python -m tools.operators`"


@pytest.mark.full
def test_a_sample_of_the_ops_written_out_as_graphs():
    """`python -m tests.sweep Expanded` runs them all."""
    outcomes = sweep_all(case_files()["Expanded"][::40])
    assert sum(not outcome.skipped for outcome in outcomes) > 100
    assert [outcome for outcome in outcomes if outcome.error] == []


@pytest.mark.full
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_split_of_each_op_on_ranks(ranks):
    random = Random(ranks)
    files = (paths for op, paths in case_files().items() if op != "Expanded")
    drawn = [joinable(random.choice(paths), ranks, random) for paths in files]
    problems = list(filter(None, drawn))
    assert len(problems) > 140
    sharded = check_on_ranks(problems, f"x={ranks}")
    assert {"AllGather", "AllReduce", "AllToAll"} <= set(sharded.collectives)


def joinable(path, ranks, random):
    """One split of a case, at the opset that all share, if the case runs there."""
    source, feed, splits = read_case(path)
    splits = [split for split in splits if split[2] == ranks]
    if is_random(path) or source.graph.node[0].domain or not splits:
        return None
    model, arrays, entry = variant(source, feed, *random.choice(splits))
    model.ir_version = 13
    del model.opset_import[:]
    model.opset_import.add(version=JOINED_OPSET)
    try:
        run_stock(model, arrays)
    except Exception:
        return None
    return model, arrays, [f"{name}={spec}" for name, spec in entry.items()]


@pytest.mark.parametrize("length", [0, 4])
def test_a_split_of_an_empty_tensor_is_no_success(length, tmp_path):
    model, feed = make_model(f"g (float[{length}, 3] x) => (float[{length}, 3] y) {{ y = Abs(x) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(feed["x"]), "x"))
    onnx.save(model, path := tmp_path / "Abs.case.onnx")
    outcomes = list(sweep(path))
    assert {(o.error, o.skipped) for o in outcomes} == {(None, None if length else EMPTY)}
    assert sharding_ops(outcomes) == rows(outcomes).keys() == ({"Abs"} if length else set())
