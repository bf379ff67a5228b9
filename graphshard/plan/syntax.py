"""A plan as users write it: `--mesh`, `--shard` and plan files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.format.toml import check_version, read_toml
from graphshard.sharding import Mesh
from graphshard.sharding.spec import Factor
from graphshard.spelling import MAX_NAME_LENGTH

PLAN_VERSION = 1
CP_ATTENTION = ("gather", "all-to-all", "ring")
_TABLES = ("mesh", "shard", "stage", "cp", "shape")


@dataclass(frozen=True)
class Entry:
    """One NAME=SPEC."""

    name: str
    spec: str

    @property
    def word(self) -> str:
        """The spec without its `?`, in lower case."""
        return self.spec.strip().removesuffix("?").strip().lower()

    @property
    def optional(self) -> bool:
        return self.spec.rstrip().endswith("?")

    def __str__(self) -> str:
        return f"{self.name}={self.spec}"


@dataclass(frozen=True)
class StageEntry:
    """One NAME = STAGE. None is every stage."""

    name: str
    stage: int | None
    # It is one of the model's own annotations, and `name` is exactly a value's.
    from_model: bool = False

    def __str__(self) -> str:
        stage = '"all"' if self.stage is None else self.stage
        if self.from_model:
            return f"pipeline_stage {stage} on the node that makes {self.name!r}"
        return f"[stage] {self.name!r} = {stage}"


@dataclass(frozen=True)
class Annotation:
    """How the model's own annotations split a value: the factors of each split dimension."""

    name: str
    dims: Mapping[int, list[Factor]]
    # Otherwise it only shows what a strategy chose, and counts just where it has been changed.
    pinned: bool = True
    # The node that wants the value so; None for the node that makes it.
    user: ir.Node | None = None


@dataclass(frozen=True)
class Plan:
    mesh: Mesh
    entries: tuple[Entry, ...] = ()
    cp_attention: str = "gather"
    annotations: tuple[Annotation, ...] = ()
    stages: tuple[StageEntry, ...] = ()
    # Typical lengths, by input and dimension, for comparing costs. The result serves any.
    input_sizes: Mapping[tuple[str, int], int] = field(default_factory=dict)


def read_cp_attention(text: str) -> str:
    if (method := text.strip().lower()) not in CP_ATTENTION:
        raise InputError(f"--cp-attention is {text!r}: use {', '.join(CP_ATTENTION)}")
    return method


def read_plan(
    mesh: str | Mapping[str, int] | None,
    shard: Mapping[str, str] | Iterable[str] | None,
    file: PathLike | None,
    default_mesh: Mesh | None = None,
) -> Plan | None:
    """The plan of the flags and the file, if there is any. A flag replaces the file's own."""
    tables = _read_file(Path(file)) if file is not None else {}
    flags = list(_flag_entries(shard or ()))
    replaced = {entry.name for entry in flags}
    entries = [e for e in _table_entries(file, tables.get("shard", {})) if e.name not in replaced]
    entries += flags
    stages = tuple(_stage_entries(file, tables.get("stage", {})))
    lengths = dict(_input_sizes(file, tables.get("shape", {})))
    method = _cp_attention(file, tables.get("cp", {}))
    if mesh is not None:
        grid = Mesh(mesh)
    elif "mesh" in tables:
        try:
            grid = Mesh(tables["mesh"])
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
    elif default_mesh is not None:
        grid = default_mesh
    elif file is not None:
        raise InputError(
            f"the plan {file} has no mesh: add a [mesh] table, or give --mesh or --ranks"
        )
    elif entries:
        raise InputError("the plan has no mesh: give --mesh, as in --mesh tp=2, or --ranks")
    else:
        return None
    return Plan(grid, tuple(entries), method, stages=stages, input_sizes=lengths)


def _cp_attention(file: PathLike | None, table: Mapping[str, Any]) -> str:
    given = {key.lower(): str(item).strip().lower() for key, item in table.items()}
    method = given.pop("attention", "gather")
    if given or method not in CP_ATTENTION:
        raise InputError(f"{file}: [cp] takes only attention, one of {', '.join(CP_ATTENTION)}")
    return method


def _input_sizes(
    file: PathLike | None, table: Mapping[str, Any]
) -> Iterator[tuple[tuple[str, int], int]]:
    for name, shape in _flatten(file, table):
        if not isinstance(shape, list) or not all(
            length == "_" or (type(length) is int and 0 <= length < 2**63) for length in shape
        ):
            raise InputError(f'{file}: the shape of {name!r} must be a list such as [8, "_"]')
        yield from (((name, dim), length) for dim, length in enumerate(shape) if length != "_")


def _flag_entries(shard: Mapping[str, str] | Iterable[str]) -> Iterator[Entry]:
    if isinstance(shard, Mapping):
        yield from _table_entries("shard", shard)
        return
    for text in [shard] if isinstance(shard, str) else shard:
        name, _, spec = text.rpartition("=")
        if not name.strip() or not spec.strip():
            raise InputError(f"bad --shard {text!r}: write NAME=SPEC, as in input_ids=dp,_")
        yield Entry(name, spec)


def _table_entries(file: PathLike | None, table: Mapping[str, Any]) -> Iterator[Entry]:
    for name, spec in _flatten(file, table):
        if not isinstance(spec, str):
            raise InputError(f'{file}: the spec of {name!r} must be a string such as "dp,_"')
        yield Entry(name, spec)


def _stage_entries(file: PathLike | None, table: Mapping[str, Any]) -> Iterator[StageEntry]:
    for name, stage in _flatten(file, table):
        word = str(stage).strip().lower()
        if word != "all" and not re.fullmatch(r"-?[0-9]{1,18}", word):
            raise InputError(f'{file}: the stage of {name!r} is {stage!r}: give a number or "all"')
        yield StageEntry(name, None if word == "all" else int(word))


def _flatten(
    file: PathLike | None, table: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    if len(prefix) > MAX_NAME_LENGTH:
        raise InputError(f"{file}: a name is over the limit of {MAX_NAME_LENGTH:,} characters")
    for key, item in table.items():
        if isinstance(item, dict):  # TOML reads an unquoted fc.weight as a table
            yield from _flatten(file, item, f"{prefix}{key}.")
        else:
            yield prefix + key, item


def _read_file(path: Path) -> dict[str, dict[str, Any]]:
    document = read_toml(path, "the plan")
    check_version(document, f"the plan {path}", PLAN_VERSION)
    tables = {}
    for key, table in document.items():
        if key.lower() not in _TABLES or not isinstance(table, dict) or key.lower() in tables:
            allowed = ", ".join(f"[{name}]" for name in _TABLES)
            raise InputError(f"the plan {path} has {key!r}, but takes one each of {allowed}")
        tables[key.lower()] = table
    return tables
