import numpy as np
import pytest

from tests.harness import check
from tests.rules.one_node import integers, split_each

ONE = ["AllReduce"]


@pytest.mark.parametrize("dtype", ["float", "float16", "double", "int32", "int64", "uint64"])
def test_matmul_broadcasts_with_an_empty_shard_of_each_label(dtype):
    text = (
        f"g ({dtype}[2,1,4,2] x, {dtype}[4,2,2] w) => ({dtype}[2,4,4,2] y) {{ y = MatMul (x, w) }}"
    )
    feed = {"x": integers(0, 9, 2, 1, 4, 2), "w": integers(0, 9, 4, 2, 2)}
    assert split_each(text, only=[0, 2, 3], feed=feed) == [[], [], ONE]
    assert split_each(text, "w", only=[0, 2], feed=feed) == [[], []]


@pytest.mark.parametrize(("x", "w", "y"), [("2", "4,2,2", "[4,2]"), ("4,2", "2", "[4]")])
def test_matmul_with_a_vector(x, w, y):
    text = f"g (float[{x}] x, float[{w}] w) => (float{y} y) {{ y = MatMul (x, w) }}"
    assert split_each(text)[-1] == ONE


@pytest.mark.parametrize("dtype", ["float", "float16", "double"])
@pytest.mark.parametrize("bias", ["", "[4]", "[2,1]"])
def test_gemm_adds_its_bias_once_with_empty_shards(dtype, bias):
    text = f"""g ({dtype}[2,2] x, {dtype}[4,2] w, {dtype}{bias} c) => ({dtype}[2,4] y)
        {{ y = Gemm <transA = 1, transB = 1, alpha = 0.5, beta = 3.0> (x, w, c) }}"""
    assert split_each(text) + split_each(text, "w", only=[0]) == [ONE, [], []]


@pytest.mark.parametrize(
    ("equation", "operands", "rank", "collectives"),
    [
        ("bij, bjk -> bik", ["n,4,m", "n,m,2"], 3, [[], [], ONE]),
        ("...kj,...ja", ["n,2,4,m", "1,2,m,5"], 4, [[], [], [], ONE]),
        ("i...j->j...", ["n,m,2"], 2, [ONE, [], []]),
        ("ij,jk,kl->il", ["n,m", "m,2", "2,4"], 2, [[], ONE]),
        ("ij,ij->i", ["n,m", "n,1"], 1, [[], ONE]),
    ],
)
def test_einsum(equation, operands, rank, collectives):
    names = "xwv"[: len(operands)]
    inputs = ", ".join(f"float[{shape}] {n}" for n, shape in zip(names, operands, strict=True))
    text = f"""g ({inputs}) => (float[{",".join("?" * rank)}] y)
        {{ y = Einsum <equation = "{equation}"> ({", ".join(names)}) }}"""
    assert split_each(text, sizes=[{"n": 2, "m": 5}, {"n": 5, "m": 2}]) == collectives


def test_einsum_keeps_a_diagonal_whole():
    text = 'g (float[2,3,3] x) => (float[2,3] y) { y = Einsum <equation = "bii->bi"> (x) }'
    assert split_each(text, only=[0]) == [[]]
    assert check(text, "p=2", "x=_,p,_").fallbacks == ["Einsum"]


def test_einsum_counts_the_flops_of_a_matrix_product():
    text = """g (float[4,3] x, float[3,5] w) => (float[4,5] y)
        { y = Einsum <equation = "ik,kj"> (x, w) }"""
    sharded = check(text, "dp=2", weights="w")
    assert sharded.model.manifest.flops == 2 * 4 * 3 * 5
    assert sharded.flop_share({"x": np.zeros((4, 3))}) == 0.5


def test_determinants_split_on_the_batch():
    text = "g (float[n,2,3,3] x) => (float[n,2] y) { y = Det (x) }"
    assert split_each(text, only=[0, 1], sizes={"n": 5}) == [[], []]
