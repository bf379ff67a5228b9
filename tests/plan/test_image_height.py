"""`cp` on convolutional models: rows are split, and only halos and statistics travel."""

from collections import Counter

import numpy as np
import pytest

from graphshard.format import ops
from tests.harness import assert_same, check, make_model, run_stock, shard

CONV = "Conv <pads = [1,1,1,1]>"
# Over 2 and 3 ranks: even, odd, and with ranks that have no row.
SIZES = [{"b": 2, "h": h, "w": 5} for h in (12, 7, 1)]
TWICE = "float[4] twice = {1, 1, 2, 2}"

DECODER = f"""
g (float[b,2,h,w] z, float[4,2,3,3] k0, float[4,4,3,3] k1, float[3,4,3,3] k2, float[2] gain,
        float[2] bias, float[4,4] wq, float[4,4] wk, float[4,4] wv) => (float[?,?,?,?] y)
    <int64[3] grouped = {{0, 2, -1}}, int64[3] flat = {{0, 4, -1}}, {TWICE}> {{
    x = {CONV} (z, k0)
    shape = Shape(x)
    pixels = Reshape(x, flat)
    tokens = Transpose <perm = [0,2,1]> (pixels)
    q = MatMul(tokens, wq) k = MatMul(tokens, wk) v = MatMul(tokens, wv)
    kt = Transpose <perm = [0,2,1]> (k)
    scores = MatMul(q, kt) p = Softmax(scores) attended = MatMul(p, v)
    planes = Transpose <perm = [0,2,1]> (attended)
    image = Reshape(planes, shape)
    middle = Add(image, x)
    large = Resize(middle, "", twice)
    wide = {CONV} (large, k1)
    groups = Reshape(wide, grouped)
    unit = InstanceNormalization(groups, gain, bias)
    large_shape = Shape(wide)
    normed = Reshape(unit, large_shape)
    summed = Add(normed, large)
    y = {CONV} (summed, k2)
}}"""
DECODER_WEIGHTS = "k0 k1 k2 gain bias wq wk wv"


def gathered(sharded):
    return [ops.metadata(n)[ops.CARRIES] for n in sharded.nodes if n.op_type == "AllGather"]


@pytest.mark.parametrize(("mesh", "method"), [("cp=3", "gather"), ("dp=2,cp=2", "ring")])
def test_a_decoder_gathers_only_keys_values_and_the_image(mesh, method):
    sharded = check(DECODER, mesh, weights=DECODER_WEIGHTS, sizes=SIZES, cp_attention=method)
    assert set(gathered(sharded)) == ({"y"} if method == "ring" else {"kt", "v", "y"})
    assert (sharded.fallbacks, sharded.warnings) == ([], [])
    feed = make_model(DECODER, DECODER_WEIGHTS, sizes=SIZES[0])[1]
    assert sharded.flop_share(feed) == pytest.approx(1 / sharded.model.manifest.mesh.size)


@pytest.mark.parametrize(("height", "shifts"), [(8, 0), (7, 1)])
def test_fixed_heights_cost_one_halo_a_convolution(height, shifts):
    text = DECODER.replace("[b,2,h,w]", f"[1,2,{height},{height}]")
    sharded = check(text, "cp=2", weights=DECODER_WEIGHTS)
    assert Counter(sharded.collectives) == {"AllToAll": 3 + shifts, "AllGather": 3, "AllReduce": 1}


def test_a_unet_with_strides_skips_and_odd_heights():
    text = f"""g (float[b,2,h,w] x, float[4,2,3,3] k0, float[4,4,3,3] k1, float[4,4,2,2] k2,
            float[2,8,3,3] k3, float[4] gain, float[4] bias) => (float[?,?,?,?] y)
        <int64[8] corner = {{0,0,0,0,0,0,2,2}}> {{
        skip = {CONV} (x, k0)
        padded = Pad(skip, corner)
        half = Conv <strides = [2,2]> (padded, k1)
        normed = GroupNormalization <num_groups = 2> (half, gain, bias)
        pooled = MaxPool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]> (normed)
        spread = ConvTranspose <strides = [2,2]> (pooled, k2)
        shape = Shape(skip)
        back = Resize(spread, "", "", shape)
        both = Concat <axis = 1> (back, skip)
        y = {CONV} (both, k3)
    }}"""
    sharded = check(text, "cp=2", weights="k0 k1 k2 k3 gain bias", sizes=SIZES, opset=21)
    assert (gathered(sharded), sharded.fallbacks) == (["y"], [])


@pytest.mark.parametrize(("join", "channels"), [("Add", 4), ("Concat <axis = 1>", 8)])
def test_a_skip_meets_a_height_that_was_halved_and_doubled(join, channels):
    nodes = f"""half = MaxPool <kernel_shape = [1,1], strides = [2,2]> (a)
        back = Resize(half, "", twice) c = {join} (back, a)"""
    text = between_convolutions(nodes, TWICE, channels=channels)
    sharded = check(
        text, "cp=3", weights="k0 k1", sizes=[{"b": 1, "h": h, "w": 4} for h in (2, 10)]
    )
    assert (gathered(sharded), sharded.fallbacks) == (["y"], [])
    with pytest.raises(Exception, match=r"requires that|Concat|Add"):
        sharded.run_unrolled({"x": np.ones((1, 4, 7, 4), np.float32)})


def test_a_classifier_sums_its_pooled_rows():
    text = f"""g (float[b,2,h,w] x, float[4,2,3,3] k, float[4,3] head) => (float[?,?] y) {{
        features = {CONV} (x, k)
        pooled = GlobalAveragePool(features)
        flat = Flatten(pooled)
        y = MatMul(flat, head)
    }}"""
    sharded = check(text, "cp=2", weights="k head", sizes=SIZES)
    assert sharded.spec("features") == "[b, 4, h:cp, w]"
    assert sharded.collectives == ["AllToAll", "AllReduce"]


@pytest.mark.parametrize(
    ("shape", "kernel", "spec"),
    [("b,2,h", "3", "[b, 4, h:cp]"), ("b,2,3,h,w", "3,3,3", "[b, 4, 3, h:cp, w]")],
)
def test_sound_and_video(shape, kernel, spec):
    text = f"""g (float[{shape}] x, float[4,2,{kernel}] k) => (float[] y) {{
        made = Conv <pads = {[1] * 2 * len(kernel.split(","))}> (x, k) y = Relu(made)
    }}"""
    assert check(text, "cp=2", weights="k", sizes=SIZES).spec("made") == spec


def test_a_transformer_on_patches_splits_its_tokens():
    text = """g (float[1,2,6,4] x, float[4,2,2,2] k) => (float[] y) <int64[3] flat = {0, 4, -1}> {
        patches = Conv <strides = [2,2]> (x, k)
        kt = Reshape(patches, flat)
        q = Transpose <perm = [0,2,1]> (kt)
        scores = MatMul(q, kt) p = Softmax(scores) y = MatMul(p, q)
    }"""
    sharded = check(text, "cp=2", weights="k")
    assert (sharded.spec("q"), "AllToAll" in sharded.collectives) == ("[1, 6:cp, 4]", False)


def between_convolutions(nodes, constants, shape="b,4,h,w", channels=4):
    return f"""g (float[{shape}] x, float[4,4,3,3] k0, float[2,{channels},3,3] k1) => (float[] y)
        <{constants}> {{ a = {CONV} (x, k0) {nodes} y = {CONV} (c, k1) }}"""


@pytest.mark.parametrize(
    ("op", "channels", "shape"),
    [("DepthToSpace", 1, "b,4,h,w"), ("SpaceToDepth", 16, "1,4,10,4")],
)
def test_pixel_shuffles(op, channels, shape):
    text = between_convolutions(f"c = {op} <blocksize = 2> (a)", TWICE, shape, channels)
    assert gathered(check(text, "cp=2", weights="k0 k1", sizes=SIZES[:2])) == ["y"]


@pytest.mark.parametrize("mode", ["reflect", "edge"])
@pytest.mark.parametrize("mesh", ["cp=2", "cp=5"])
def test_borders_that_repeat_rows(mode, mesh):
    nodes, pads = f'c = Pad <mode = "{mode}"> (a, pads)', "int64[8] pads = {0,0,3,1,0,0,2,0}"
    sizes = [{"b": 1, "h": h, "w": 3} for h in (4, 5, 11)]
    sharded = check(between_convolutions(nodes, pads), mesh, weights="k0 k1", sizes=sizes)
    assert gathered(sharded) == ["y"]


@pytest.mark.parametrize(
    ("mode", "coordinates", "target"),
    [
        ("linear", "align_corners", '"", twice'),
        ("cubic", "align_corners", '"", "", sizes'),
        ("nearest", "asymmetric", '"", "", sizes'),
        ("linear", "pytorch_half_pixel", '"", "", sizes'),
        ("linear", "half_pixel", '"", other'),
        ("cubic", "half_pixel_symmetric", '"", other'),
    ],
)
def test_resizing_by_any_scale(mode, coordinates, target):
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}"'
    constants = f"{TWICE}, float[4] other = {{1, 1, 0.375, 1.5}}, int64[4] sizes = {{1, 4, 13, 7}}"
    text = between_convolutions(f"c = Resize <{attributes}> (a, {target})", constants, "1,4,h,w")
    sizes = [{"h": h, "w": 4} for h in (3, 13, 61)]
    assert gathered(check(text, "cp=3", weights="k0 k1", sizes=sizes)) == ["y"]


def test_the_variance_of_a_large_image_is_exact():
    text = """g (float[1,1,2048,2048] x, float[1] gain, float[1] bias) => (float[] y) {
        y = InstanceNormalization(x, gain, bias)
    }"""
    model, feed = make_model(text, "gain bias", {"gain": np.ones(1), "bias": np.zeros(1)})
    assert_same(shard(model, "cp=2", "x=_,_,cp,_").run_unrolled(feed), run_stock(model, feed))
