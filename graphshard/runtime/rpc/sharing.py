"""What the scripts on a launcher's ranks tell each other. A plain script is alone."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from graphshard.runtime.comm.collectives import all_gather
from graphshard.runtime.comm.group import Group
from graphshard.runtime.launch.launcher import find_launcher
from graphshard.runtime.options import Options
from graphshard.runtime.rpc.joined import world
from graphshard.runtime.values import Array

_Item = TypeVar("_Item")


def share(options: Options, title: str, document: object) -> list[Any]:
    """Every rank's JSON document. All come with the same `title`."""
    return _among_ranks(options, title, Group.share, document)


def share_arrays(options: Options, title: str, own: Mapping[str, Array]) -> list[dict[str, Array]]:
    """Every rank's arrays of numbers, whatever their names, types and shapes."""
    return _among_ranks(options, title, _share_arrays, dict(own))


def _among_ranks(
    options: Options, title: str, exchange: Callable[[Group, _Item], list[_Item]], own: _Item
) -> list[_Item]:
    if not (launcher := find_launcher()):
        return [own]
    ranks = world(launcher, options.transport)
    found: list[_Item] = ranks.together(title, "", lambda: exchange(ranks.transport.everyone, own))
    return found


def _share_arrays(group: Group, own: dict[str, Array]) -> list[dict[str, Array]]:
    found = []
    layouts = group.share([(name, a.dtype.name, a.shape) for name, a in own.items()])
    lengths = [
        [np.dtype(t).itemsize * math.prod(shape) for _, t, shape in each] for each in layouts
    ]
    content = b"".join(a.astype(a.dtype.name, copy=False).tobytes() for a in own.values())
    (everything,) = all_gather(
        group, np.frombuffer(content, np.uint8), [sum(each) for each in lengths], dim=0
    )
    pieces = iter(np.split(everything, np.cumsum([n for each in lengths for n in each], dtype=int)))
    for layout in layouts:
        # Copies, since a piece need not be aligned.
        found.append({name: next(pieces).copy().view(t).reshape(s) for name, t, s in layout})
    return found
