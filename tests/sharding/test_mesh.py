import itertools

import numpy as np
import pytest

from graphshard import InputError, Mesh


def test_ranks_fill_the_mesh_in_row_major_order():
    mesh = Mesh("a=2,b=3,c=4")
    for rank, place in enumerate(np.ndindex(2, 3, 4)):
        assert mesh.coordinates(rank) == dict(zip("abc", place, strict=True))
        assert mesh.rank(mesh.coordinates(rank)) == rank


@pytest.mark.parametrize(
    "axes", [order for count in range(4) for order in itertools.permutations("abc", count)]
)
def test_groups_along_any_axes_in_any_order(axes):
    mesh, grid = Mesh("a=2,b=3,c=4"), np.arange(24).reshape(2, 3, 4)
    order = ["abc".index(axis) for axis in (*sorted(set("abc") - set(axes)), *axes)]
    expected = list(map(tuple, grid.transpose(order).reshape(-1, mesh.group_size(axes)).tolist()))
    assert mesh.groups(axes) == expected
    assert all(mesh.group(rank, axes) == group for group in expected for rank in group)


def test_is_read_as_people_type_it():
    assert Mesh(" DP = 2 , tp=3,") == Mesh({"dp": 2, "tp": np.int64(3)}) != Mesh("tp=3,dp=2")
    assert Mesh("cafe\u0301=2") == Mesh("caf\u00e9=2")


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ("", "no axis"),
        ("tp", "NAME=SIZE"),
        ("tp=two", "NAME=SIZE"),
        ("tp=2.5", "NAME=SIZE"),
        ("tp=0", "from 1 up"),
        ("tp=-2", "from 1 up"),
        ({"tp": True}, "from 1 up"),
        ({"tp": 2.0}, "from 1 up"),
        ("tp=2,TP=2", "repeated"),
        ("a+b=2", "axis name"),
        ("_=2", "axis name"),
        ("a=64,b=65", "limit is 4,096"),
    ],
)
def test_refuses_bad_axes(axes, message):
    with pytest.raises(InputError, match=message):
        Mesh(axes)


def test_refuses_ranks_and_axes_that_it_lacks():
    mesh = Mesh("a=2")
    for call in (
        lambda: mesh.coordinates(2),
        lambda: mesh.rank({"a": -1}),
        lambda: mesh.groups("b"),
        lambda: mesh.group(0, ["a", "a"]),
    ):
        with pytest.raises(InputError):
            call()


def test_tesseract():
    mesh = Mesh.tesseract(18, depth=2)
    for k, j, i in np.ndindex(2, 3, 3):
        assert mesh.coordinates(i + 3 * (j + 3 * k)) == {"depth": k, "row": j, "col": i}
    assert Mesh.tesseract(8, 2).groups(["depth", "row"]) == [(0, 2, 4, 6), (1, 3, 5, 7)]


@pytest.mark.parametrize(("size", "depth"), [(8, 1), (9, 2), (4, 0), (0, 1), (-4, -1), (2, 4)])
def test_tesseract_refuses_other_sizes(size, depth):
    with pytest.raises(InputError, match="depth"):
        Mesh.tesseract(size, depth)
