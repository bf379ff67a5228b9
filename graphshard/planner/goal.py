"""What the planner is asked for: its flags, checked."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.format.manifest import Fallback
from graphshard.plan.syntax import Plan, read_plan
from graphshard.planner.cluster import Cluster, read_cluster
from graphshard.planner.units import read_bytes
from graphshard.sharding.mesh import MAX_RANKS, Mesh

OBJECTIVES = ("latency", "throughput")
_NO_MESH = Mesh("dp=1")


@dataclass(frozen=True)
class Goal:
    ranks: int
    fixed: Mapping[str, int]  # the axes of a mesh that the user gave
    memory: int | None
    objective: str
    cluster: Cluster
    cluster_file: PathLike | None
    strict: bool


def read_goal(
    mesh: str | Mapping[str, int] | None,
    shard: Mapping[str, str] | Iterable[str] | None,
    plan: PathLike | None,
    *,
    ranks: int | None = None,
    memory: int | str | None = None,
    objective: str | None = None,
    cluster: PathLike | None = None,
    save_plan: PathLike | None = None,
    strict: bool = False,
) -> tuple[Plan | None, Goal | None]:
    """The plan as far as it is given, and a goal if any flag calls for the planner."""
    flags = {
        "--ranks": ranks,
        "--memory": memory,
        "--objective": objective,
        "--cluster": cluster,
        "--save-plan": save_plan,
    }
    if not (used := [flag for flag, value in flags.items() if value is not None]):
        return read_plan(mesh, shard, plan), None
    given = read_plan(mesh, shard, plan, default_mesh=_NO_MESH) or Plan(_NO_MESH)
    fixed = {} if given.mesh is _NO_MESH else given.mesh
    if ranks is None and not fixed:
        raise InputError(f"{used[0]} needs a number of ranks: give --ranks, as in --ranks 4")
    aim = str(objective or OBJECTIVES[0]).strip().lower()
    if aim not in OBJECTIVES:
        raise InputError(f"--objective is {objective!r}: choose {' or '.join(OBJECTIVES)}")
    limit = None if memory is None else read_bytes(memory)
    count = given.mesh.size if ranks is None else checked_ranks(ranks)
    if count % given.mesh.size:
        raise InputError(
            f"--ranks {count} is no multiple of the {given.mesh.size} ranks of the mesh "
            f"{given.mesh}: change one, or leave the mesh to the planner"
        )
    return given, Goal(count, fixed, limit, aim, read_cluster(cluster), cluster, strict)


def checked_ranks(ranks: object, least: int = 1) -> int:
    if isinstance(ranks, numbers.Integral) and least <= int(ranks) <= MAX_RANKS:
        return int(ranks)
    raise InputError(f"--ranks is {ranks!r}: give a whole number from {least} to {MAX_RANKS:,}")


def refuse_fallbacks(fallbacks: Sequence[Fallback]) -> None:
    if fallbacks:
        raise InputError(f"--strict allows no fallback, but {describe_fallbacks(fallbacks)}")


def describe_fallbacks(fallbacks: Sequence[Fallback]) -> str:
    first, more = fallbacks[0], f"; and {len(fallbacks) - 1} more" if fallbacks[1:] else ""
    return f"node {first.node!r} ({first.op}) gathers its inputs: {first.reason}{more}"
