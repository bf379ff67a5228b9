"""Slice, Split, Concat, the borders of padding.py and the blocks of blocks.py."""

import pytest

from graphshard.format import ops
from tests.harness import check
from tests.rules.one_node import split_each

FAR = 2**63 - 1
EXCHANGE = ["AllToAll"]
SIZES = [{"n": 11}, {"n": 4}, {"n": 1}]


def constants(**vectors):
    listed = (f"int64[{len(v)}] {n} = {{{','.join(map(str, v))}}}" for n, v in vectors.items())
    return f"<{', '.join(listed)}>"


def sliced(shape, start, stop, step):
    return f"""g (float[{shape}] x) => (float[?,?] y)
        {constants(s=[start], e=[stop], a=[0], p=[step])} {{ y = Slice (x, s, e, a, p) }}"""


@pytest.mark.parametrize(
    "bounds", [(1, FAR, 1), (-1, FAR, 1), (2, -1, 3), (-1, -FAR, -1), (8, 0, -2), (5, 2, 1)]
)
def test_a_slice_moves_only_the_rows_that_it_takes(bounds):
    assert split_each(sliced("n,2", *bounds), sizes=SIZES) == [EXCHANGE, []]


def test_bounds_computed_from_sizes():
    text = f"""g (float[n,2] x, float[m] z) => (float[?,2] y) {constants(e=[FAR])}
        {{ s = Shape (z) y = Slice (x, s, e) }}"""
    assert split_each(text, sizes=[{"n": 9, "m": 2}, {"n": 2, "m": 3}]) == [EXCHANGE, []]


def test_bounds_known_only_at_run_time_leave_other_dimensions_split():
    text = f"""g (float[5,4] x, int64[1] s) => (float[?,4] y) {constants(e=[FAR], a=[0])}
        {{ y = Slice (x, s, e, a) }}"""
    assert split_each(text, only=[1], feed={"s": [2]}) == [[]]


@pytest.mark.parametrize(
    ("gate", "up", "spec"),
    [((0, 10, 1), (10, FAR, 1), "(2)(10:tp)"), ((0, FAR, 2), (1, FAR, 2), "20:tp")],
)
def test_tp_splits_through_slices_of_a_packed_weight(gate, up, spec):
    bounds = {f"{n}{at}": [v[at]] for n, v in {"g": gate, "u": up}.items() for at in range(3)}
    text = f"""g (float[n,3] x, float[3,20] w, float[10,3] down) => (float[n,3] y)
        {constants(a=[1], **bounds)} {{
        packed = MatMul (x, w)
        gate = Slice (packed, g0, g1, a, g2)
        up = Slice (packed, u0, u1, a, u2)
        h = Mul (gate, up)
        y = MatMul (h, down) }}"""
    options = {"weights": "w down", "sizes": {"n": 2}}
    sharded = check(text, "tp=2", **options)
    assert (sharded.collectives, sharded.spec("w")) == (["AllReduce"], f"[3, {spec}]")
    assert check(text, "tp=6", **options).collectives == ["AllReduce"]


def test_an_unequal_split():
    text = f"""g (float[7,2] x) => (float[2,2] a, float[0,2] b, float[5,2] c)
        {constants(s=[2, 0, 5])} {{ a, b, c = Split (x, s) }}"""
    rows, columns = split_each(text)
    assert (set(rows), columns) == ({"AllToAll"}, [])


def test_halves_of_a_dynamic_length():
    text = "g (float[n,2] x) => (float[?,2] a, float[?,2] b) { a, b = Split <num_outputs=2> (x) }"
    assert split_each(text, sizes=SIZES[:2]) == [EXCHANGE * 2, []]


def test_an_unequal_concat():
    text = "g (float[n,2] x, float[m,2] z) => (float[?,2] y) { y = Concat <axis = 0> (z, x) }"
    sizes = [{"n": 7, "m": 1}, {"n": 1, "m": 4}, {"n": 2, "m": 0}]
    assert split_each(text, sizes=sizes) == [EXCHANGE * 2, []]


def test_equal_parts_are_joined_and_cut_in_place():
    text = """g (float[n,2] x) => (float[n,2] a, float[n,2] b) {
        z = Neg (x) both = Concat <axis = 0> (x, z) a, b = Split <num_outputs = 2> (both) }"""
    assert split_each(text, sizes=SIZES) == [[], []]


def padded(mode, pads):
    return f"""g (float[n,4] x) => (float[?,?] y) {constants(p=pads)[:-1]}, float fill = {{2.5}}>
        {{ y = Pad <mode = "{mode}"> (x, p, fill) }}"""


@pytest.mark.parametrize("pads", [[5, 1, 2, 0], [-1, -1, 3, -2]])
def test_constant_borders(pads):
    assert split_each(padded("constant", pads), sizes=SIZES[:2]) == [EXCHANGE, EXCHANGE]


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_copied_borders_along_other_dimensions(mode):
    assert split_each(padded(mode, [0, 2, 0, 1]), only=[0], sizes=SIZES) == [[]]


def test_center_crop_pad():
    text = f"""g (float[2,n] x) => (float[2,6] y) {constants(s=[6])}
        {{ y = CenterCropPad <axes = [-1]> (x, s) }}"""
    assert split_each(text, sizes=SIZES) == [[], EXCHANGE]


@pytest.mark.parametrize(
    ("node", "reduced"),
    [("Slice (sum, one, three)", "y"), ("Pad (sum, crop)", "y"), ("Pad (sum, crop, fill)", "sum")],
)
def test_a_partial_sum_is_completed_once_it_is_smaller_unless_a_constant_joins_it(node, reduced):
    text = f"""g (float[6,4] x, float[4,2] w) => (float[?,?] y)
        {constants(one=[1], three=[3], crop=[-4, 0, 1, 0])[:-1]}, float fill = {{2.5}}>
        {{ sum = MatMul (x, w) y = {node} }}"""
    nodes = check(text, "p=2", "x=_,p").nodes
    assert [ops.metadata(n)[ops.CARRIES] for n in nodes if n.op_type == "AllReduce"] == [reduced]


def test_tile_repeats_each_shard():
    text = f"g (float[n,2] x) => (float[?,2] y) {constants(r=[3, 1])} {{ y = Tile (x, r) }}"
    sharded = check(text, "p=3", "x=p,_", sizes=SIZES)
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space_and_back(mode):
    text = f"""g (float[n,8,h,2] x) => (float[n,8,h,2] y) {{
        wide = DepthToSpace <blocksize = 2, mode = "{mode}"> (x)
        y = SpaceToDepth <blocksize = 2> (wide) }}"""
    assert split_each(text, only=[0, 2, 3], sizes={"n": 2, "h": 5}) == [[], [], []]


def test_col2im_splits_its_batch_and_channels():
    text = f"""g (float[n,8,4] x) => (float[n,2,3,3] y) {constants(image=[3, 3], block=[2, 2])}
        {{ y = Col2Im (x, image, block) }}"""
    sharded = check(text, "p=3,q=2", "x=p,q,_", sizes=SIZES)
    assert (set(sharded.collectives), sharded.fallbacks) == ({"AllGather"}, [])
