"""The lengths of a model's inputs, as `--dim` and `--inputs` give them."""

import itertools
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.runtime.arrays import Arrays as Arrays
from graphshard.runtime.arrays import read_arrays

Inputs = PathLike | Mapping[str, NDArray[Any]]
Place = tuple[str, int]  # an input, and one of its dimensions


def as_arrays(inputs: Inputs, names: Sequence[str] = (), role: str = "input") -> Arrays:
    return dict(inputs) if isinstance(inputs, Mapping) else read_arrays(inputs, names, role)


def input_lengths(
    declared: Mapping[str, Sequence[str]],
    aliases: Mapping[str, Place],
    dims: Mapping[str, int] | None,
    inputs: Inputs | None,
) -> dict[Place, int]:
    """What `inputs` and, above them, `dims` say.

    `declared` has each input's dimension names, "" for none. `aliases` are further names.
    """
    nameless = (n for n, (source, at) in aliases.items() if not any(declared[source][at : at + 1]))
    names = {*itertools.chain(*declared.values()), *nameless}
    dims = _checked_dims(dims, sorted(names - {""}), aliases)
    found: dict[Place, int] = {}
    for name, array in as_arrays(inputs or {}, list(declared)).items():
        if name not in declared:
            raise InputError(f"the model has no input {name!r}: it has {', '.join(declared)}")
        if declared[name] and np.ndim(array) != (rank := len(declared[name])):
            raise InputError(f"input {name!r} has {np.ndim(array)} dimensions, not {rank}")
        found |= {(name, at): length for at, length in enumerate(np.shape(array))}
    for source, spellings in declared.items():
        found |= {(source, at): dims[name] for at, name in enumerate(spellings) if name in dims}
    return found | {place: dims[name] for name, place in aliases.items() if name in dims}


def _checked_dims(
    dims: Mapping[str, int] | None, names: list[str], aliases: Container[str]
) -> dict[str, int]:
    for name, size in (dims or {}).items():
        if name not in names and name not in aliases:
            choices = f"choose from {', '.join(names)}" if names else "its sizes are all fixed"
            raise InputError(f"the model has no dynamic dimension {name!r}: {choices}")
        if not hasattr(size, "__index__") or size < 0:
            raise InputError(f"dimension {name!r} has size {size!r}: give a whole number from 0 up")
    return {name: operator.index(size) for name, size in (dims or {}).items()}
