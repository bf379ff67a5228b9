"""Which values a plan's entries name, and which mesh axes they put on each dimension."""

import difflib
import fnmatch
import unicodedata
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.facts import values
from graphshard.plan.syntax import Entry, Plan
from graphshard.rules.site import shardable_shape
from graphshard.sharding.spec import parse_axes


class Request(NamedTuple):
    """What an entry asks of one value."""

    entry: Entry
    axes: list[tuple[str, ...]]
    exact: bool


def resolve(
    plan: Plan, graph: ir.Graph, original_names: Collection[str], warn: Callable[[str], None]
) -> dict[ir.Value, Request]:
    """An exact name outranks a glob. Other disagreements are errors."""
    by_name = {value.name or "": value for value in values(graph)}
    requests: dict[ir.Value, Request] = {}
    for entry in plan.entries:
        names, exact = _match(entry, original_names)
        if not any(name in by_name for name in names):
            warn(f"skipped {entry}: that value is unused, or is folded into others")
        for value in (by_name[name] for name in names if name in by_name):
            if (axes := _axes(plan, entry, value, warn)) is None:
                continue
            request = Request(entry, axes, exact)
            earlier = requests.setdefault(value, request)
            if earlier.exact == exact and earlier.axes != axes:
                raise InputError(
                    f"{earlier.entry} and {entry} disagree about {value.name!r}: drop one"
                )
            if exact:
                requests[value] = request
    return requests


def _match(entry: Entry, names: Collection[str]) -> tuple[list[str], bool]:
    if entry.name in names:
        return [entry.name], True
    typed = _plain(entry.name)
    if same := [name for name in names if _plain(name) == typed]:
        return same, True
    if matches := [name for name in names if fnmatch.fnmatchcase(_plain(name), typed)]:
        return matches, False
    raise InputError(f"{entry.name!r} matches no value of the model{_suggest(typed, names)}")


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def _suggest(typed: str, names: Iterable[str]) -> str:
    lowered = {name.lower(): name for name in names}
    near = difflib.get_close_matches(typed.lower(), lowered, n=5, cutoff=0.4)
    return f": near names are {', '.join(repr(lowered[name]) for name in near)}" if near else ""


def _axes(
    plan: Plan, entry: Entry, value: ir.Value, warn: Callable[[str], None]
) -> list[tuple[str, ...]] | None:
    text = entry.spec.strip()
    shape = shardable_shape(value)
    try:
        axes = parse_axes(text.removesuffix("?"), plan.mesh, len(shape or ()))
    except InputError as error:
        raise InputError(f"{entry}: {error}") from None
    if shape is not None and axes is not None:
        return axes
    what = "is no numeric tensor of known rank" if shape is None else f"has shape {list(shape)}"
    if not text.endswith("?"):
        raise InputError(
            f"{entry} does not fit {value.name!r}, which {what}: give one entry a dimension, "
            "or end the spec in ? to skip it"
        )
    warn(f"skipped {entry} for {value.name!r}, which {what}")
    return None
