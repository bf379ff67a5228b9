"""One suite for both transports. The reference is docs/format.md, spelled in numpy."""

import ml_dtypes
import numpy as np
import pytest

from graphshard import InputError, Mesh, RunError
from graphshard.runtime.options import Options
from graphshard.runtime.rpc.ranks import open_ranks
from tests.runtime.residents import Probe
from tests.runtime.samples import TRANSPORTS

MESH = Mesh("a=2,b=2")
AXES = [["a"], ["b"], ["a", "b"], ["b", "a"]]
FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = [*FLOATS, *INTEGERS, bool]
FOLDS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
random = np.random.default_rng(0)


@pytest.fixture(scope="module", params=["mailbox", *TRANSPORTS])
def ranks(request):
    """On one host, sums and gathers go through shared memory, and the rest through MPI."""
    one_host = request.param == "mailbox"
    options = Options.checked(transport=None if one_host else request.param, threads=1, timeout=60)
    ranks = open_ranks(Probe, one_host, mesh=MESH, options=options)
    ranks.transport = request.param
    yield ranks
    ranks.close()


def sample(shape, dtype):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.asarray(random.integers(0, 4, shape)).astype(dtype)


def cut(x, dim, start, count):
    return np.take(x, np.arange(start, start + count), dim)


def fold(reduction, parts):
    return np.asarray(FOLDS[reduction].reduce(np.stack(parts), dtype=parts[0].dtype))


def check(ranks, op, axes, attributes, inputs, expected, results=1):
    """`inputs(m)` is what member m gives; `expected(m, xs)` what it gets, given all members'."""
    groups = [MESH.group(rank, axes) for rank in range(MESH.size)]
    given = [list(map(np.asarray, inputs(group.index(r)))) for r, group in enumerate(groups)]
    wanted = [
        [
            expected(group.index(rank), [given[member][index] for member in group])
            for index in range(results)
        ]
        for rank, group in enumerate(groups)
    ]
    lent = (*FLOATS, "int8", "uint8", "int32", "int64")
    on_device = ranks.transport == "torch" and given[0][0].dtype in lent
    for torch_tensors in {False, on_device}:
        found = ranks.call(Probe.collective, op, axes, attributes, given, results, torch_tensors)
        for got, want in zip(found, wanted, strict=True):
            for (dtype, shape, content), array in zip(got, want, strict=True):
                actual = np.frombuffer(bytes.fromhex(content), dtype).reshape(shape)
                assert (actual.dtype, actual.shape) == (array.dtype, array.shape)
                np.testing.assert_array_equal(actual.astype(float), array.astype(float))


@pytest.mark.parametrize("reduction", FOLDS)
def test_all_reduce_of_every_type(ranks, reduction):
    for index, dtype in enumerate(TYPES):
        check(
            ranks,
            "AllReduce",
            AXES[index % len(AXES)],
            {"reduction": reduction},
            lambda m, dtype=dtype: [sample(shape, dtype) for shape in [(2, 3), (), (0, 2), (1,)]],
            lambda m, xs: fold(reduction, xs),
            results=4,
        )


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
@pytest.mark.parametrize("reduction", ["sum", "max"])
def test_all_reduce_of_scalars_and_of_nothing(ranks, shape, reduction):
    def inputs(m):
        return [sample(shape, np.float32)]

    attributes = {"reduction": reduction}
    check(ranks, "AllReduce", ["a"], attributes, inputs, lambda m, xs: fold(reduction, xs))


@pytest.mark.parametrize("reduction", ["max", "min"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_max_and_min_keep_the_nan_of_any_member(ranks, reduction, dtype):
    def inputs(m):
        return [np.where(np.arange(5) == m, np.nan, -m).astype(dtype)]

    def expected(m, xs):
        return np.array([*[np.nan] * 4, 0 if reduction == "max" else -3], dtype)

    check(ranks, "AllReduce", ["a", "b"], {"reduction": reduction}, inputs, expected)


def test_narrow_floats_are_summed_in_float32(ranks):
    def inputs(m):
        return [np.array([[2048, 60000], [1, 60000], [1, -60000], [0, -60000]][m], np.float16)]

    expected = np.array([2050, 0], np.float16)
    check(ranks, "AllReduce", ["a", "b"], {"reduction": "sum"}, inputs, lambda m, xs: expected)


@pytest.mark.parametrize("length", [7, 50_000])
def test_all_members_get_the_same_bits(ranks, length):
    given = [[random.standard_normal(length, np.float32)] for _ in range(MESH.size)]
    found = ranks.call(Probe.collective, "AllReduce", ["b", "a"], {"reduction": "sum"}, given)
    assert all(result == found[0] for result in found)


def layouts():
    """Axes, uneven counts, a shape and a dimension of it, and a type."""
    counts = {1: [[3, 2], [0, 4], [0, 0]], 2: [[3, 0, 2, 1], [2, 2, 2, 2], [1, 0, 0, 0]]}
    shapes = [((5, 3), 0), ((2, 5, 3), 1), ((1, 4), -1), ((3, 1), 1), ((0, 2), 1)]
    for index, dtype in enumerate(2 * TYPES):
        axes = AXES[index % len(AXES)]
        yield axes, counts[len(axes)][index % 3], *shapes[index % len(shapes)], dtype


def resized(shape, dim, length):
    return tuple(length if at == dim % len(shape) else size for at, size in enumerate(shape))


def test_all_gather(ranks):
    def case(axes, counts, shape, dim, dtype):
        def inputs(m):
            return [sample(resized(shape, dim, counts[m]), dtype), counts]

        check(ranks, "AllGather", axes, {"dim": dim}, inputs, lambda m, xs: np.concatenate(xs, dim))

    for layout in layouts():
        case(*layout)


@pytest.mark.parametrize("reduction", ["sum", "min"])
def test_reduce_scatter(ranks, reduction):
    def case(axes, counts, shape, dim, dtype):
        check(
            ranks,
            "ReduceScatter",
            axes,
            {"dim": dim, "reduction": reduction},
            lambda m: [sample(resized(shape, dim, sum(counts)), dtype), counts],
            lambda m, xs: cut(fold(reduction, xs), dim, sum(counts[:m]), counts[m]),
        )

    for layout in layouts():
        case(*layout)


def test_all_to_all_moves_the_split_to_another_dimension(ranks):
    def case(axes, rows, dtype):
        columns = rows[::-1]
        starts = np.cumsum([0, *columns[:-1]])
        check(
            ranks,
            "AllToAll",
            axes,
            {"split_dim": 0, "concat_dim": 2},
            lambda m: [sample((sum(columns), 2, rows[m]), dtype), starts, columns, rows],
            lambda m, xs: cut(np.concatenate(xs, 2), 0, starts[m], columns[m]),
        )

    for axes, counts, _, _, dtype in layouts():
        case(axes, counts, dtype)


def test_all_to_all_exchanges_halos(ranks):
    def window(m):
        return max(3 * m - 1, 0), min(3 * m + 4, 12)

    def overlap(holder, taker):
        start, stop = np.clip(np.array(window(taker)) - 3 * holder, 0, 3)
        return start, stop - start

    def inputs(m):
        starts, counts = zip(*(overlap(m, j) for j in range(4)), strict=True)
        return [sample((2, 3), np.float32), starts, counts, [overlap(j, m)[1] for j in range(4)]]

    def expected(m, xs):
        return np.concatenate(xs, 1)[:, slice(*window(m))]

    check(ranks, "AllToAll", ["b", "a"], {"split_dim": 1, "concat_dim": 1}, inputs, expected)


@pytest.mark.parametrize("sources", [[1, 2, 3, 0], [0, 2, 1, 3], [3, 3, 0, 0]])
@pytest.mark.parametrize("dtype", [bool, ml_dtypes.bfloat16, np.int64])
def test_permute(ranks, sources, dtype):
    check(
        ranks,
        "Permute",
        ["b", "a"],
        {"sources": sources},
        lambda m: [sample((m, 2), dtype), [sources[m], 2]],
        lambda m, xs: xs[sources[m]],
    )


@pytest.mark.parametrize("culprit", [0, 3])
def test_bad_input_on_one_rank_frees_the_others_from_their_collective(ranks, culprit):
    for axes, total in (["a", "b"], 6), (["a"], 2):
        with pytest.raises(InputError, match=rf"^no such id \(rank {culprit}\)$"):
            ranks.call(Probe.total, axes, culprit, "refuses")
        assert ranks.call(Probe.total, axes) == [total]


@pytest.mark.parametrize("kind", ["sum", "gather", "exchange", "broadcast"])
def test_refused_runs_leave_nothing_behind(ranks, kind):
    expected = [6] * 4 if kind == "sum" else [0, 1, 2, 3]
    assert ranks.call(Probe.cut_off, kind, None) == expected
    before = ranks.call(Probe.holdings)
    for culprit in 0, 2, 3, 3:
        with pytest.raises(InputError, match="no such id"):
            ranks.call(Probe.cut_off, kind, culprit)
    assert ranks.call(Probe.cut_off, kind, None) == expected
    assert ranks.call(Probe.holdings) == before


@pytest.mark.parametrize("length", [4097, 32768, 70001])
def test_sums_and_gathers_longer_than_a_letter(ranks, length):
    def inputs(m):
        return [sample((length,), np.float32)]

    check(ranks, "AllReduce", ["a", "b"], {}, inputs, lambda m, xs: fold("sum", xs))
    counts = [length, 3]
    check(
        ranks,
        "AllGather",
        ["b"],
        {"dim": 0},
        lambda m: [sample((counts[m],), np.float32), counts],
        lambda m, xs: np.concatenate(xs),
    )


def test_a_sum_of_unequal_tensors_is_an_error():
    ranks = open_ranks(Probe, mesh=Mesh("a=2"), options=Options.checked(threads=1))
    with pytest.raises(RunError, match="tensors of different sizes"):
        ranks.call(
            Probe.collective, "AllReduce", ["a"], {}, [[np.ones(n, np.float32)] for n in (2, 3)]
        )


@pytest.mark.full
@pytest.mark.parametrize(
    ("transport", "one_host"), [("mpi", True), ("mpi", False), ("torch", False)]
)
def test_messages_over_2_gb(transport, one_host):
    n = 2**29 + 5
    ranks = open_ranks(
        Probe, one_host, mesh=Mesh("a=2"), options=Options.checked(transport=transport)
    )
    try:
        assert ranks.call(Probe.large, "AllReduce", n) == 2 * [[n, [3], [14], 3 * n + 11]]
        assert ranks.call(Probe.large, "AllGather", n) == 2 * [[n, [1], [7], n + 6]]
        assert ranks.call(Probe.large, "Permute", n) == [[0, [], [], 0], [n, [1], [7], n + 6]]
    finally:
        ranks.close()
