"""A model of one node, checked under a split of each dimension of an input."""

import re

import numpy as np

from graphshard.format import ops
from tests.harness import check


def moved(sharded):
    """The collectives, but for the gathers that end the run."""
    outputs = {value.name for value in sharded.model.proto.graph.output}
    nodes = [n for n in sharded.nodes if n.domain == ops.DOMAIN and ops.communicates(n)]
    return [n.op_type for n in nodes if n.op_type != "AllGather" or n.output[0] not in outputs]


def split_each(text, name="x", only=None, **options):
    """The collectives under a split over 3 ranks of each dimension of `name`, or `only` those.

    No split may fall back. A length of 2 or 4 leaves a rank empty, and 5 is uneven.
    """
    rank = re.search(rf"\[([^]]*)\] {name}\b", text)[1].count(",") + 1
    found = []
    for dim in range(rank) if only is None else only:
        spec = ",".join("p" if at == dim else "_" for at in range(rank))
        sharded = check(text, "p=3", f"{name}={spec}", **options)
        assert sharded.fallbacks == []
        found.append(moved(sharded))
    return found


def integers(low, high, *shape):
    return np.random.default_rng(1).integers(low, high, shape)
