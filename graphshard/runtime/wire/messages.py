"""Nested lists, dicts and arrays on a link. Arrays go from and into their own memory.

A tuple arrives as a list, a dataclass as a dict and a path as a string.
"""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (gives numpy the names of its types)
import numpy as np

from graphshard.runtime.values import Array, dtype_name
from graphshard.runtime.wire.link import Source

_STAGED_BYTES = 1 << 18  # small enough to stay in the processor's cache
_ROW_BYTES = 1 << 15  # from here on, a system call for each row is cheaper than a second copy
_PLAIN = {str, int, float, bool, type(None)}


@dataclass(frozen=True)
class ArrayPart:
    """One rank's box of an array, which the receiver puts together from all the parts of `name`.

    `view` and `box` are as `ShardingSpec.window` gives them.
    """

    name: str
    shape: tuple[int, ...]
    view: tuple[int, ...]
    box: tuple[slice, ...]
    array: Array


def encode(message: object) -> tuple[Any, list[memoryview]]:
    """The arguments of `Link.send` for `message`."""
    buffers: list[memoryview] = []
    return _describe(message, buffers), buffers


def receive(link: Source) -> Any:
    return decode(link.receive(), link, {})


def decode(item: Any, link: Source, wholes: dict[str, Array]) -> Any:
    """The message of a document, whose arrays follow on `link`.

    Each part is written into its array in `wholes`, which stands for it. Threads may share that.
    """
    if type(item) in _PLAIN:
        return item
    match item:
        case {"plain": plain}:
            return plain
        case {"items": items}:
            return {key: decode(value, link, wholes) for key, value in items}
        case {"part": [name, shape, view, bounds], "dtype": dtype}:
            whole = wholes.setdefault(name, np.empty(shape, dtype))
            _fill(link, whole.reshape(view)[tuple(slice(*run) for run in bounds)])
            return whole
        case {"strings": strings, "shape": shape}:
            return np.array(strings, object).reshape(shape)
        case {"fill": fill, "dtype": dtype, "shape": shape}:
            return np.full(shape, fill, dtype)
        case {"dtype": dtype, "shape": shape}:
            array = np.empty(shape, dtype)
            link.read_into(_memory(array))
            return array
    return [decode(element, link, wholes) for element in item]


def _describe(item: object, buffers: list[memoryview]) -> Any:
    if type(item) in _PLAIN:
        return item
    if isinstance(item, list | tuple):
        if _PLAIN.issuperset(map(type, item)):  # a decoder's names are many, and need no walk
            return {"plain": item}
        return [_describe(element, buffers) for element in item]
    if isinstance(item, np.ndarray):
        if item.dtype.kind in "OU":
            return {"shape": item.shape, "strings": item.ravel().tolist()}
        # An attention mask without padding would otherwise grow with the cache.
        if item.dtype.kind in "iub" and _is_uniform(item):
            return {"shape": item.shape, "dtype": dtype_name(item.dtype), "fill": item.item(0)}
        return _attach(item, buffers)
    if isinstance(item, ArrayPart):
        content = item.array.reshape([run.stop - run.start for run in item.box])
        bounds = [(run.start, run.stop) for run in item.box]
        return _attach(content, buffers) | {"part": [item.name, item.shape, item.view, bounds]}
    if isinstance(item, Mapping):
        if {str}.issuperset(map(type, item)) and _PLAIN.issuperset(map(type, item.values())):
            return {"plain": dict(item)}
        return {"items": [[key, _describe(value, buffers)] for key, value in item.items()]}
    if is_dataclass(item):
        return _describe(vars(item), buffers)
    if isinstance(item, Path):
        return str(item)
    return item.item() if isinstance(item, np.generic) else item


def _attach(array: Array, buffers: list[memoryview]) -> dict[str, Any]:
    buffers.append(_memory(np.asarray(array, array.dtype.newbyteorder("="), "C")))
    return {"shape": array.shape, "dtype": dtype_name(array.dtype)}


def _is_uniform(array: Array) -> bool:
    if not array.size or array.item(0) != array.item(-1):
        return False
    return array.size <= 2 or bool(array.min() == array.max())


def _fill(link: Source, place: Array) -> None:
    if place.flags.c_contiguous:
        link.read_into(_memory(place))
    elif place[0].nbytes >= _ROW_BYTES:
        for row in place:
            _fill(link, row)
    elif place.nbytes <= _STAGED_BYTES:
        place[...] = np.frombuffer(link.read(place.nbytes), place.dtype).reshape(place.shape)
    else:
        for piece in np.array_split(place, 2):
            _fill(link, piece)


def _memory(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data
