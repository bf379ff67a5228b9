import pytest

from tests.harness import check, make_model
from tests.rules.one_node import integers, moved, split_each

SUM = ["AllReduce"]
REDUCTIONS = ["add", "mul", "max", "min"]


def scatter_nd(reduction):
    return f"""g (float[4,5,n] x, int64[k,2] i, float[u,m] updates) => (float[4,5,n] y)
        {{ y = ScatterND <reduction = "{reduction}"> (x, i, updates) }}"""


def scatter_elements(reduction):
    return f"""g (float[4,n] x, int32[k,n] i, float[u,m] updates) => (float[4,n] y)
        {{ y = ScatterElements <reduction = "{reduction}"> (x, i, updates) }}"""


SIZES = {"n": 2, "m": 2, "k": 4, "u": 4}
DISTINCT = {"feed": {"i": [[3, 0], [0, -1], [-3, 2], [2, 1]]}, "sizes": SIZES}
REPEATED = {"feed": {"i": [[3, 0], [0, -1], [-1, 0], [3, 0]]}, "sizes": SIZES}


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_a_rank_writes_only_its_own_rows(reduction):
    assert split_each(scatter_nd(reduction), **DISTINCT) == [[], [], []]
    assert split_each(scatter_elements(reduction), **DISTINCT) == [[], []]


@pytest.mark.parametrize("make", [scatter_nd, scatter_elements])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_split_updates_count_the_data_once(make, reduction):
    assert split_each(make(reduction), "updates", only=[0], **REPEATED) == [SUM]


@pytest.mark.parametrize("make", [scatter_nd, scatter_elements])
def test_rows_and_updates_split_at_once_as_in_an_embeddings_gradient(make):
    sharded = check(make("add"), "p=3,q=2", "x=p,...", "updates=q,_", **REPEATED)
    assert sorted(sharded.collectives) == ["AllGather", "AllReduce"]


def test_updates_that_overwrite_are_gathered():
    sharded = check(scatter_nd("none"), "p=2", "updates=p,_", **DISTINCT)
    assert (sharded.fallbacks, moved(sharded)) == (["ScatterND"], ["AllGather"])


def test_a_row_out_of_range_is_an_error():
    sharded = check(scatter_elements("add"), "p=2", "x=p,_", **DISTINCT)
    _, feed = make_model(scatter_elements("add"), feed={"i": [[4, 0]] * 4}, sizes=SIZES)
    with pytest.raises(Exception, match="out of range"):
        sharded.run_unrolled(feed)


def test_a_cache_is_split_by_batch_and_head():
    text = """g (float[n,2,6,4] x, float[m,2,2,4] new, int64[4] at) => (float[n,2,6,4] y)
        { y = TensorScatter (x, new, at) }"""
    options = {"feed": {"at": integers(0, 5, 4)}, "sizes": {"n": 4, "m": 4}, "opset": 24}
    assert split_each(text, only=[0, 1, 3], **options) == [[], [], []]
