"""Reshard steps, played out on numpy arrays."""

import math
import random

import numpy as np
import pytest

from graphshard import InputError, Mesh, ShardingSpec
from graphshard.sharding import reshard_cost, reshard_steps

MESHES = [Mesh("a=2,b=2"), Mesh("a=2,b=3"), Mesh("a=2,b=2,c=2"), Mesh("a=3,b=2,c=2")]


def random_spec(chance, mesh, shape, may_be_partial):
    spec = ShardingSpec(mesh, shape)
    axes = chance.sample(list(mesh), len(mesh))
    while axes:
        count = chance.choice([1, 1, 2])
        some, axes = axes[:count], axes[count:]
        dim = chance.randrange(len(shape))
        outer = chance.choice([1, 1, *divisors(shape[dim])])
        units = chance.choice([shape[dim] // outer, *divisors(shape[dim] // outer)])
        kind = chance.random()
        try:
            if kind < 0.65:
                spec = spec.split(dim, some, outer=outer, units=units)
            elif kind < 0.85:
                spec = spec.as_partial(spec.partial | (set(some) & may_be_partial))
        except InputError:
            continue  # it clashes with an earlier split of that dimension
    return spec


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


def elements(spec, rank):
    """Which elements of the whole tensor a rank holds."""
    whole = np.arange(math.prod(spec.shape)).reshape(spec.shape)
    return spec.shard(whole, rank).ravel().tolist()


def play(step, held):
    """Each rank's elements after `step`, drawing only on what its kind of op can reach."""
    mesh, after = step.source.mesh, []
    for rank in range(mesh.size):
        group = [held[member] for member in mesh.group(rank, step.axes)]
        wanted = elements(step.target, rank)
        if step.op == "Scatter":
            pool = held[rank]
        elif step.op in ("AllReduce", "ReduceScatter"):
            assert all(member.keys() == held[rank].keys() for member in group)
            pool = {index: sum(member[index] for member in group) for index in held[rank]}
        elif step.op == "Permute":
            pool = next(member for member in group if list(member) == wanted)
        else:
            pool = {index: value for member in group for index, value in member.items()}
            assert len(pool) == sum(map(len, group))
        if step.op in ("AllReduce", "AllGather"):
            assert sorted(pool) == sorted(wanted)
        after.append({index: pool[index] for index in wanted})
    return after


def totals(spec, held):
    """What each rank would hold if the partial sums were added up."""
    groups = (spec.mesh.group(rank, sorted(spec.partial)) for rank in range(spec.mesh.size))
    return [
        {i: sum(held[member][i] for member in group) for i in held[group[0]]} for group in groups
    ]


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_steps_lead_from_any_spec_to_any_other(mesh):
    chance, seen = random.Random(str(mesh)), set()
    for _ in range(200):
        shape = tuple(chance.choice([1, 3, 4, 5, 6, 12]) for _ in range(chance.randint(1, 2)))
        source = random_spec(chance, mesh, shape, set(mesh))
        target = random_spec(chance, mesh, shape, source.partial)
        # Unequal parts, so that a dropped or doubled one shows.
        shares = [1 + 3 ** mesh.group(r, sorted(source.partial)).index(r) for r in range(mesh.size)]
        held = [{i: (i + 1) * shares[r] for i in elements(source, r)} for r in range(mesh.size)]
        scale = sum(shares[rank] for rank in mesh.group(0, sorted(source.partial)))
        now = source
        for step in reshard_steps(source, target):
            assert step.source == now
            held, now = play(step, held), step.target
            seen.add(step.op)
        assert now == target
        expected = [{i: (i + 1) * scale for i in elements(target, r)} for r in range(mesh.size)]
        assert totals(target, held) == expected, f"{source} to {target}"
    assert seen >= {"Scatter", "AllReduce", "ReduceScatter", "AllGather", "AllToAll"}


def spec(text, shape):
    splits, _, partial = text.partition(" partial ")
    return ShardingSpec.parse(splits, MESHES[0], shape).as_partial(partial.split())


@pytest.mark.parametrize("shape", [(8, 8), (7, 5)])
@pytest.mark.parametrize(
    ("source", "target", "steps", "cost"),
    [
        ("a,b", "a,b", "", 0),
        ("_,_", "a+b,_", "Scatter ab", 0),
        ("a,_", "_,_", "AllGather a", 1 / 2),
        ("a+b,_", "_,_", "AllGather ab", 3 / 4),
        ("a+b,_", "a,_", "AllGather b", 1 / 4),
        ("a,_", "_,a", "AllToAll a", 1 / 4),
        ("a,b", "b,a", "Permute ab", 1 / 4),
        ("a,_", "b,_", "Permute ab", 1 / 2),
        ("a,_", "_,b", "Scatter b, AllGather a", 1 / 4),
        ("_,_ partial a b", "_,_", "AllReduce ab", 3 / 2),
        ("_,_ partial a", "a,_", "ReduceScatter a", 1 / 2),
        ("_,_ partial a b", "a+b,_", "ReduceScatter ab", 3 / 4),
        ("_,_ partial a", "b,_", "Scatter b, AllReduce a", 1 / 2),
        ("b,_ partial a", "_,_", "AllReduce a, AllGather b", 1),
    ],
)
def test_takes_the_cheapest_way(source, target, steps, cost, shape):
    ends = spec(source, shape), spec(target, shape)
    assert ", ".join(f"{step.op} {''.join(step.axes)}" for step in reshard_steps(*ends)) == steps
    assert reshard_cost(*ends) == pytest.approx(cost)


def test_nothing_makes_a_value_partial():
    with pytest.raises(ValueError, match="no collective"):
        reshard_steps(spec("_", [4]), spec("_ partial a", [4]))
