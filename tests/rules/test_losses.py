import numpy as np
import pytest

from tests.harness import check, make_model, shard
from tests.rules.one_node import integers, moved, split_each

OPS = ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"]
MEAN = """g (float[n,c] x, int64[m] labels) => (float y)
    { y = SoftmaxCrossEntropyLoss <ignore_index = -100> (x, labels) }"""


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("op", OPS)
def test_weighted_loss_under_every_split(op, reduction):
    shape = "[4,2]" if reduction == "none" else ""
    text = f"""g (float[4,4,2] x, int32[4,2] labels, float[4] weights) => (float{shape} y)
        {{ y = {op} <reduction = "{reduction}", ignore_index = 1> (x, labels, weights) }}"""
    feed = {"labels": [[1, 1], [1, 1], [0, 3], [-1, 2]], "weights": [1, 2, 3, 4]}
    rows = {"none": 0, "sum": 1, "mean": 2}[reduction]
    classes = max(rows, 1) + (op == OPS[0])
    assert split_each(text, feed=feed) == [["AllReduce"] * n for n in (rows, classes, rows)]


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_log_prob_with_rows_and_classes_split(dtype):
    text = f"""g ({dtype}[n,c] x, int64[n] labels) => ({dtype} y, {dtype}[n,c] log_prob)
        {{ y, log_prob = SoftmaxCrossEntropyLoss (x, labels) }}"""
    feed, sizes = {"labels": integers(0, 7, 5)}, {"n": 5, "c": 7}
    sharded = check(text, "p=2,q=3", "x=p,q", feed=feed, sizes=sizes)
    assert moved(sharded).count("AllReduce") == 3
    assert sharded.fallbacks == []


@pytest.mark.parametrize("labels", [[-100, -100, 1], [-100] * 3])
def test_ignored_rows_count_for_nothing_even_when_infinite(labels):
    x = [[-np.inf, 1], [-np.inf, 2], [3, 4]]
    split_each(MEAN, feed={"x": x, "labels": labels})


@pytest.mark.parametrize("spec", ["p,_", "_,p"])
@pytest.mark.parametrize("label", [3, -4])
def test_a_label_out_of_range_is_still_an_error(spec, label):
    model, feed = make_model(MEAN, feed={"labels": [0, label]}, sizes={"n": 2, "c": 3})
    with pytest.raises(Exception, match=f"out of data bounds, idx={label}"):
        shard(model, "p=2", f"x={spec}").run_unrolled(feed)
