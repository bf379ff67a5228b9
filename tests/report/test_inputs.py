"""The inputs that `verify` makes up."""

import numpy as np
import pytest

from graphshard.report.inputs import MadeInputs
from graphshard.testing import fill_weights
from tests.format.handmade import parse


def made(inputs, body, given=None):
    model = parse(f"g ({inputs}, float[6400, 2] table) => (float[] y) {{ {body} }}")
    fill_weights(model.graph, ["table"])
    return MadeInputs(model.graph, given or {}, 4, {})


@pytest.mark.parametrize(
    "body",
    [
        "narrow = Cast <to = 6> (ids) y = Gather(table, narrow)",
        "z = Constant <value_int = 0> () c = Less(ids, z) i = Where(c, z, ids) y = Gather(table, i)",
        "s = Shape(ids) t = Transpose(ids) i = Reshape(t, s) y = Gather(table, i)",
        "z = Constant <value_int = 0> () i = Add(ids, z) y = Gather(table, i)",
        "t = Cast <to = 10> (table) i = Clip(ids) y = Gather(t, i)",
        "y = com.microsoft.GatherBlockQuantized(table, ids, table)",
        'y = com.microsoft.EmbedLayerNormalization(ids, "", table, table)',
    ],
)
def test_ids_reach_every_stretch_of_their_table(body):
    ids = next(made("int64[b, s] ids", body).candidates())["ids"]
    assert sorted(ids.ravel() // 100) == list(range(64))


@pytest.mark.parametrize(
    "kind", ["uint8[b, 3, 8, 8]", "uint8[b, 64]", "int8[b, 64]", "int32[b, 64]"]
)
def test_pixels_vary(kind):
    feed = next(
        made(f"{kind} image", "x = Cast <to = 1> (image) y = MatMul(x, table)").candidates()
    )
    assert len(np.unique(feed["image"])) > 100


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "float"])
def test_masks_are_padded(dtype):
    mask = next(made(f"{dtype}[b, s] Mask", "y = Neg(table)").candidates())["Mask"]
    assert mask.tolist() == [[1] * (16 - row) + [0] * row for row in range(4)]


def test_a_decoders_mask_covers_its_cache():
    def lengths(feed):
        return [feed[name].shape[1] for name in ("ids", "cache", "mask")]

    inputs = "int64[b, s] ids, int64[b, total] mask, float[b, past, 8] cache"
    decoder = made(inputs, "y = Gather(table, ids)")
    assert list(map(lengths, decoder.candidates()))[:2] == [[16, 16, 32], [16, 0, 16]]
    assert lengths(next(decoder.decoding_steps())) == [1, 16, 17]
    given = made(inputs, "y = Gather(table, ids)", {"s": 3, "past": 5})
    assert lengths(next(given.candidates())) == [3, 5, 8]
    assert not list(given.decoding_steps())
