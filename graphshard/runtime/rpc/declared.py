"""Giving a call's arguments and result the types that its method declares.

A message holds only JSON's types and arrays. The receiver's own annotations say what to make of
them, so a message never names a class to build.
"""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any, get_type_hints

import msgspec


def arguments_for(function: Callable[..., object], given: Sequence[Any], skipped: int) -> Any:
    """`given` as the parameters of `function` that follow the first `skipped`."""
    return _convert(given, _parameters(function, skipped, len(given)))


def result_of(function: Callable[..., object], given: Any) -> Any:
    return _convert([given], _result(function))[0]


@cache
def _parameters(function: Callable[..., object], skipped: int, count: int) -> type[msgspec.Struct]:
    names, hints = list(signature(function).parameters)[skipped:], get_type_hints(function)
    # The last name may be that of *arguments.
    return _row([hints.get(names[min(at, len(names) - 1)], Any) for at in range(count)])


@cache
def _result(function: Callable[..., object]) -> type[msgspec.Struct]:
    return _row([get_type_hints(function).get("return", Any)])


def _row(kinds: Sequence[Any]) -> type[msgspec.Struct]:
    """msgspec analyses a Struct's types once, and a tuple's on each use."""
    fields = [(f"field_{at}", kind) for at, kind in enumerate(kinds)]
    return msgspec.defstruct("Row", fields, array_like=True)


def _convert(items: Sequence[Any], row: type[msgspec.Struct]) -> tuple[Any, ...]:
    return msgspec.structs.astuple(msgspec.convert(items, row, dec_hook=_build))


def _build(kind: type, item: Any) -> Any:
    return Path(item) if kind is Path else item
