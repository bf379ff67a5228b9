import numpy as np
import onnx_ir as ir
import pytest

from graphshard.graph.builder import Builder
from graphshard.graph.facts import set_shape
from graphshard.graph.program import Program
from graphshard.rules.forms.shard_index import shard_index
from graphshard.sharding import Mesh
from graphshard.sharding.spec import Factor
from tests.harness import check, make_model, run_stock, shard
from tests.rules.one_node import integers, moved, split_each

SUM = ["AllReduce"]


def index_on(rank, ids, factors, dtype="int64"):
    """What `shard_index` makes of `ids` on one of 2 ranks."""
    text = f"g ({dtype}[{len(ids)},1] ids) => ({dtype}[?,1] y) {{ y = Identity (ids) }}"
    model, feed = make_model(text, feed={"ids": ids})
    program = Program(ir.serde.deserialize_model(model))
    (given,), (node,) = program.graph.inputs, program.graph
    set_shape(given, (len(ids), 1))
    own = shard_index(Builder(program, node), given, factors, Mesh("tp=2"), {"tp": rank})
    node.replace_input_with(0, own)
    return run_stock(ir.serde.serialize_model(program.model), feed)["y"].tolist()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_shard_index_keeps_owned_ids(dtype):
    rows = [Factor(20, ("tp",))]
    assert index_on(0, [[16], [1]], rows, dtype) == [[-1], [1]]
    assert index_on(1, [[16], [1], [-1], [-20]], rows, dtype) == [[6], [-1], [9], [-1]]


def test_shard_index_on_uneven_empty_and_factored_shards():
    assert index_on(1, [[2], [3], [4]], [Factor(5, ("tp",))]) == [[-1], [0], [1]]
    assert index_on(1, [[0], [-1]], [Factor(1, ("tp",))]) == [[-1], [-1]]
    factors = [Factor(2), Factor(3, ("tp",)), Factor(2)]
    assert index_on(1, [[3], [4], [5], [6], [11]], factors) == [[-1], [0], [1], [-1], [3]]


@pytest.mark.parametrize("wrong", [20, -21])
def test_an_id_out_of_range_is_an_error(wrong):
    with pytest.raises(Exception, match="out of range"):
        index_on(0, [[wrong]], [Factor(20, ("tp",))])


def test_gather_along_each_dimension():
    text = "g (float[2,v,5] x, int32[n,2] i) => (float[2,n,2,5] y) { y = Gather <axis=1> (x, i) }"
    options = {"feed": {"i": integers(-4, 4, 4, 2)}, "sizes": [{"v": 4}, {"v": 7}]}
    assert split_each(text, **options) == [[], SUM, []]
    assert split_each(text, "i", **options) == [[], []]


TYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 double"


@pytest.mark.parametrize("dtype", TYPES.split())
def test_a_split_table_of_any_type(dtype):
    text = f"g ({dtype}[4,2] x, int64[3] i) => ({dtype}[3,2] y) {{ y = Gather (x, i) }}"
    feed = {"x": integers(-2, 3, 4, 2) * (2**60 + 1 if "64" in dtype else 1), "i": [3, 0, -2]}
    assert split_each(text, only=[0], feed=feed) == [SUM]


def test_a_split_table_of_bfloat16():
    text = """g (float[4,2] x, int64[3] i) => (float[3,2] y)
        { t = Cast <to = 16> (x) r = Gather (t, i) y = Cast <to = 1> (r) }"""
    assert moved(check(text, "p=2", "x=p,_", feed={"i": [3, 0, -2]})) == SUM


def test_an_infinity_in_a_row_that_is_not_read_stays_there():
    text = "g (float[4] x, int64[2] i) => (float[2] y) { y = Gather (x, i) }"
    split_each(text, feed={"x": [1, np.inf, 2, np.nan], "i": [0, 2]})


def test_gather_elements():
    text = "g (float[n,4] x, int64[n,5] i) => (float[n,5] y) { y = GatherElements <axis=1> (x, i) }"
    options = {"feed": {"i": integers(-4, 4, 2, 5)}, "sizes": {"n": 2}}
    assert split_each(text, **options) == [[], SUM]
    assert split_each(text, "i", **options) == [[], []]


def test_one_row_of_indices_does_not_broadcast():
    text = "g (float[4,3] x, int64[1,2] i) => (float[1,2] y) { y = GatherElements <axis=1> (x, i) }"
    assert check(text, "p=2", "x=p,_", feed={"i": [[2, 0]]}).fallbacks == ["GatherElements"]


def test_gather_nd():
    text = """g (float[n,4,5,2] x, int64[n,4,2] i) => (float[n,4,2] y)
        { y = GatherND <batch_dims = 1> (x, i) }"""
    options = {"feed": {"i": integers(-4, 4, 2, 4, 2)}, "sizes": {"n": 2}}
    assert split_each(text, **options) == [[], SUM, SUM, []]
    assert split_each(text, "i", only=[0, 1], **options) == [[], []]
    assert moved(check(text, "p=2,q=2", "x=_,p,q,_", **options)) == SUM


def test_compress_leaves_other_dimensions_split():
    text = "g (float[n,3] x, bool[3] c) => (float[n,?] y) { y = Compress <axis = 1> (x, c) }"
    assert split_each(text, only=[0], feed={"c": [1, 0, 1]}, sizes=[{"n": 2}, {"n": 5}]) == [[]]


def test_reverse_sequence():
    text = "g (float[3,n,2] x, int64[4] l) => (float[3,n,2] y) { y = ReverseSequence (x, l) }"
    assert split_each(text, only=[1, 2], feed={"l": [3, 1, 2, 0]}, sizes={"n": 4}) == [[], []]


def test_one_hot_splits_its_ids_and_its_classes():
    text = """g (int64[n,2] x, float[5,2] z) => (float[n,5,2] y)
        <int64 depth = {5}, float[2] values = {-1, 3}>
        { hot = OneHot <axis = 1> (x, depth, values) y = Mul (hot, z) }"""
    options = {"feed": {"x": [[0, 4], [-1, 7], [-6, 2], [-5, 3]]}}
    assert split_each(text, **options) == [[], []]
    assert check(text, "p=3", "z=p,_", **options).spec("hot") == "[n, 5:p, 2]"


def test_eye_like():
    text = "g (float[n,5] x) => (int32[n,5] y) { y = EyeLike <k = 1, dtype = 6> (x) }"
    assert split_each(text, sizes=[{"n": 2}, {"n": 7}]) == [[], []]


@pytest.mark.parametrize("dtype", ["float", "float16", "double"])
@pytest.mark.parametrize("ids", [[0, 1, 2, 3], [2], 0])
def test_a_split_table_keeps_the_sign_of_a_zero(dtype, ids):
    shape = list(np.shape(ids))
    text = f"g ({dtype}[4, 2] table, int64{shape or ''} ids) => ({dtype}{[*shape, 2]} y) {{ y = Gather (table, ids) }}"
    table = np.array([[-0.0, 0.0], [-np.inf, 1], [0.0, -0.0], [np.inf, -1]])
    model, feed = make_model(text, feed={"table": table, "ids": ids})
    sharded = shard(model, "x=3", "table=x,_")
    assert sharded.collectives == ["AllReduce"]
    assert sharded.run_unrolled(feed)["y"].tobytes() == run_stock(model, feed)["y"].tobytes()
