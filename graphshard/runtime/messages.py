"""Nested lists, dicts and arrays on a link. Arrays go from and into their own memory."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401 (gives numpy the names of its types)
import numpy as np

from graphshard.runtime.link import Link
from graphshard.runtime.values import Array


def encode(message: object) -> tuple[Any, list[memoryview]]:
    """The arguments of `Link.send` for `message`."""
    buffers = []

    def visit(item: object) -> Any:
        if isinstance(item, np.ndarray):
            if item.dtype.kind in "OU":
                return {"shape": item.shape, "strings": item.ravel().tolist()}
            buffers.append(_memory(np.asarray(item, item.dtype.newbyteorder("="), "C")))
            return {"shape": item.shape, "dtype": item.dtype.name}
        if isinstance(item, Mapping):
            return {"items": [[key, visit(value)] for key, value in item.items()]}
        if isinstance(item, list | tuple):
            return [visit(element) for element in item]
        return item.item() if isinstance(item, np.generic) else item

    return visit(message), buffers


def receive(link: Link) -> Any:
    def visit(item: Any) -> Any:
        match item:
            case {"strings": strings, "shape": shape}:
                return np.array(strings, object).reshape(shape)
            case {"dtype": dtype, "shape": shape}:
                array = np.empty(shape, dtype)
                link.read_into(_memory(array))
                return array
            case {"items": items}:
                return {key: visit(value) for key, value in items}
            case list():
                return [visit(element) for element in item]
        return item

    return visit(link.receive())


def _memory(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data
