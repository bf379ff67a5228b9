"""`verify` passes right models whose outputs are awkward, and no wrong or untested one."""

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.format.sharded import ShardedModel
from graphshard.report.compare import Tolerance
from graphshard.report.judge import Trial, blindness, judge
from tests.harness import make_model, run_stock, shard
from tools.damage_shards import measure

MLP = """g (float[n, 32] x, float[32, 64] up, float[64, 32] down, float[32] bias, float[32] ban)
        => (float[n, 32] y) {
    wide = MatMul(x, up)
    active = Tanh(wide)
    back = MatMul(active, down)
    biased = Add(back, bias)
    y = Add(biased, ban)
}"""
SPLIT = "x=2", "up=_,x", "down=x,_"
WEIGHTS = "up down bias ban"


def saved(model, folder, name="in.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def verdict(folder, right, wrong, plan, feed, quantized=False):
    """Judges the outputs alone, with the unrolled model in place of the ranks."""
    sharded = shard(wrong, *plan)
    trial = Trial(feed, sharded.run_unrolled(feed), run_stock(right, feed))
    tolerance = Tolerance.choose(right, None, None, runnable=True)
    return judge(saved(right, folder), sharded.model, trial, tolerance, quantized)


@pytest.mark.parametrize("banned", [1, 30])
@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf, np.nan])
def test_small_values_are_judged_beside_a_mask(mask, banned, tmp_path):
    ban = np.where(np.arange(32) < banned, mask, 0)
    right, feed = make_model(MLP, WEIGHTS, {"ban": ban, "bias": np.zeros(32)}, {"n": 8})
    wrong, _ = make_model(MLP, WEIGHTS, {"ban": ban, "bias": np.full(32, 0.1)}, {"n": 8})
    assert not verdict(tmp_path, right, right, SPLIT, feed).wrong
    assert verdict(tmp_path, right, wrong, SPLIT, feed).wrong == ["y"]


@pytest.mark.parametrize(
    ("dtype", "output", "last"),
    [
        ("float", "float[n, 32]", "y = Softmax(z)"),
        ("float", "float[n, 32]", "y = Log(z)"),
        ("float", "float[n, 32]", "y = Exp(z)"),
        ("float16", "float16[n, 32]", "y = Softmax(z)"),
        ("float16", "float16[n, 32]", "y = Round(z)"),
        ("float16", "int64[n, 1]", "y = ArgMax <axis = 1> (z)"),
        ("float16", "int32[n, 32]", "y = Cast <to = 6> (z)"),
        ("float16", "bool[n, 32]", "y = Greater(z, x)"),
    ],
)
def test_rounding_raises_no_alarm_but_another_graph_does(dtype, output, last, tmp_path):
    text = MLP.replace("float", dtype).replace(f"({dtype}[n, 32] y)", f"({output} y)")
    text = text.replace("y = Add(biased, ban)", f"z = Add(biased, ban) {last}")
    right, feed = make_model(text, WEIGHTS, sizes={"n": 512})
    wrong, _ = make_model(text.replace("Add(back", "Sub(back"), WEIGHTS, sizes={"n": 512})
    assert not verdict(tmp_path, right, right, SPLIT, feed).wrong
    assert verdict(tmp_path, right, wrong, SPLIT, feed).wrong == ["y"]


def test_a_tie_may_go_either_way(tmp_path):
    text = """g (float[n, 64] half, float[128, 2] w) => (int64[n, 1] y) {
        x = Concat <axis = 1> (half, half)
        scores = MatMul(x, w)
        y = ArgMax <axis = 1> (scores)
    }"""
    column = np.random.default_rng(1).standard_normal(128)
    w = np.stack([column, np.roll(column, 64)], axis=1)
    model, feed = make_model(text, "w", {"w": w}, {"n": 256})
    (output,) = verdict(tmp_path, model, model, ("x=2", "w=x,_"), feed).outputs
    assert output.excused > 20
    assert not output.problem


def test_noise_as_large_as_the_values_is_no_agreement(tmp_path):
    text = """g (float[n, 64] x, float[64, 2] w) => (float[n, 2] y) <float gain = {1e8}> {
        sums = MatMul(x, w)
        phase = Mul(sums, gain)
        y = Sin(phase)
    }"""
    model, feed = make_model(text, "w", sizes={"n": 4})
    (output,) = verdict(tmp_path, model, model, ("x=2", "w=x,_"), feed).outputs
    assert "cannot tell" in output.problem


def int4_stack(first_bias="Add"):
    layers, random = range(12), np.random.default_rng(2)
    inputs = "".join(f", uint8[256, 8, 16] q{at}, float[256, 8] s{at}" for at in layers)
    nodes = " ".join(
        f"""p{at} = com.microsoft.MatMulNBits
            <K = 256, N = 256, bits = 4, block_size = 32, accuracy_level = 4> (x{at}, q{at}, s{at})
        b{at} = {"Add" if at else first_bias}(p{at}, bias) x{at + 1} = Sin(b{at})"""
        for at in layers
    )
    feed = {f"q{at}": random.integers(256, size=(256, 8, 16)) for at in layers}
    feed |= {f"s{at}": random.uniform(0.01, 0.03, (256, 8)) for at in layers}
    feed["bias"] = np.full(256, 1e-3)
    text = f"g (float[n, 256] x0, float[256] bias{inputs}) => (float[n, 256] x12) {{ {nodes} }}"
    return make_model(text, list(feed), feed, {"n": 128})


def test_the_noise_of_int4_is_allowed_but_hides_no_error_ahead_of_it(tmp_path):
    (right, feed), (wrong, _), plan = int4_stack(), int4_stack("Sub"), ("x=2", "q*=_,x,_")
    (output,) = verdict(tmp_path, right, right, plan, feed, quantized=True).outputs
    assert not output.problem
    assert output.error > 0.004  # twice the error in the wrong model's bias
    found = verdict(tmp_path, right, wrong, plan, feed, quantized=True)
    assert found.wrong
    assert "'b0' (of Add)" in found.origin


@pytest.mark.parametrize("damaged", ["w", "bias"])
def test_an_exact_split_of_int8_is_allowed_no_noise(damaged, tmp_path):
    text = """g (int8[n, 32] rows, int8[32, 64] w, float[64] bias) => (float[n, 64] y)
            <float step = {0.013}> {
        x = DequantizeLinear(rows, step)
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)
        wide = Cast <to = 1> (sums)
        scaled = Mul(wide, scale)
        y = Add(scaled, bias)
    }"""
    rows, w = (np.random.default_rng(0).integers(-60, 60, s) for s in ((8, 32), (32, 64)))
    arrays, plan = {"rows": rows, "w": w, "bias": np.full(64, 0.5)}, ("x=2", "w=x,_")
    right, feed = make_model(text, "w bias", arrays)
    arrays[damaged].flat[0] -= 1
    wrong, _ = make_model(text, "w bias", arrays)
    assert not verdict(tmp_path, right, right, plan, feed, quantized=True).wrong
    found = verdict(tmp_path, right, wrong, plan, feed, quantized=True)
    assert found.wrong
    assert "noise" not in str(found.tolerance)


@pytest.mark.parametrize(
    ("value", "blind"),
    [
        (np.float32([np.nan, np.inf]), True),
        (np.float32([np.nan, 0, 0]), True),
        (np.float32([np.nan, 1, 2]), False),
        (np.zeros((0, 3)), True),
        (np.array([True, True]), True),
        (np.float32(0), True),
        (np.float32(0.3), False),
        ([np.int64([1]), np.int64([2])], False),
        ([], True),
        (None, True),
    ],
)
def test_outputs_that_show_nothing(value, blind):
    assert bool(blindness(value)) == blind


def test_outputs_that_show_nothing_leave_it_undecided(tmp_path):
    text = """g (float[n, 32] x, float[32, 64] w) => (float[n, 64] y, float[n, 32] other) {
        log = Log(x)
        y = MatMul(log, w)
        other = Neg(x)
    }"""
    model, feed = make_model(text, "w", sizes={"n": 4})
    source, sharded = saved(model, tmp_path), shard(model, "x=2", "w=_,x")
    result = graphshard.verify(source, sharded.model.path, feed, threads=1)
    assert not result
    assert str(result).endswith("UNDECIDED: give --inputs that show more in y")
    assert graphshard.verify(source, sharded.model.path, threads=1)  # on positive numbers


def test_a_shard_that_the_inputs_never_reach_is_still_compared(tmp_path):
    text = "g (int64[n] ids, float[100, 32] table) => (float[n, 32] y) { y = Gather(table, ids) }"
    table = np.random.default_rng(0).standard_normal((100, 32))
    right, feed = make_model(text, "table", {"table": table, "ids": [3, 7]})
    table[-1, -1] += 1e-6
    wrong = shard(make_model(text, "table", {"table": table, "ids": [3]})[0], "x=2", "table=x,_")
    result = graphshard.verify(saved(right, tmp_path), wrong.model.path, feed, threads=1)
    assert not result
    assert not result.outputs[0].problem
    assert result.origin == "the weight 'table' on rank 1 differs"


def test_big_endian_arrays_give_the_same_numbers(tmp_path):
    model, feed = make_model(MLP, WEIGHTS, sizes={"n": 4})
    source, sharded, want = saved(model, tmp_path), shard(model, *SPLIT), run_stock(model, feed)
    swapped = {"x": feed["x"].astype(">f4")}
    np.savez(tmp_path / "in.npz", **swapped)
    path, expected = sharded.model.path, {"y": want["y"].astype(">f4")}
    assert graphshard.verify(source, path, swapped, threads=1)
    assert graphshard.verify(source, path, tmp_path / "in.npz", expected=expected, threads=1)
    np.testing.assert_allclose(graphshard.run(path, swapped, threads=1)["y"], want["y"], atol=1e-4)


def test_every_wrongly_written_shard_is_caught(tmp_path):
    model, _ = make_model(MLP, WEIGHTS, sizes={"n": 4})
    tally = measure(saved(model, tmp_path), "tp=2", tmp_path, sample=1)
    assert len(tally.caught) >= 4
    assert all(tally.caught.values())
    assert list(tally.caught_by_outputs.values()) == [True]
    assert ShardedModel.load(tmp_path / "damaged.onnx").shards(0)  # its checksums are valid
