"""The machines that a plan is priced for, and the TOML file that describes them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import tomlkit

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.files import PathLike
from graphshard.format.toml import check_version, read_toml, write_toml
from graphshard.runtime.providers import PROVIDERS, Provider

FORMAT_VERSION = 2
_LIMITS = 1e-15, 1e24


@dataclass(frozen=True)
class Processor:
    """What one rank computes with."""

    flops: float = 9e10
    memory_bandwidth: float = 1.3e10
    node_latency: float = 3e-6

    def seconds(self, flops: int, traffic: int, nodes: int) -> float:
        return flops / self.flops + traffic / self.memory_bandwidth + nodes * self.node_latency


@dataclass(frozen=True)
class Interconnect:
    latency: float
    bandwidth: float


@dataclass(frozen=True)
class Cluster:
    """By default, hosts of eight ranks with a CPU core each, on 10 Gb Ethernet."""

    ranks_per_host: int = 8
    rank: Processor = Processor()
    within_host: Interconnect = Interconnect(latency=5e-7, bandwidth=3e9)
    between_hosts: Interconnect = Interconnect(latency=1.2e-4, bandwidth=1.25e8)
    provider: str = Provider.name

    @property
    def accelerated(self) -> bool:
        return self.provider != Provider.name

    def seconds(
        self, op: str, mesh: Mapping[str, int], axes: Iterable[str], size: float, count: int = 1
    ) -> float:
        """The time of `count` collectives whose operands have `size` bytes in all on a rank."""
        axes = [axis for axis in axes if mesh.get(axis, 1) > 1]
        if not axes or op in (ops.SCATTER, ops.RECV):
            return 0.0
        members = math.prod(mesh[axis] for axis in axes)
        hops, others = math.ceil(math.log2(members)), (members - 1) / members
        rounds, received = {
            "AllReduce": (2 * hops, 2 * others),
            "ReduceScatter": (hops, others),
            "AllGather": (hops, members - 1),
            "AllToAll": (members - 1, others),
        }.get(op, (1, 1))
        link = self.link(mesh, axes)
        return count * rounds * link.latency + size * received / link.bandwidth

    def link(self, mesh: Mapping[str, int], axes: Iterable[str]) -> Interconnect:
        """The slowest link in any group along `axes`. Ranks fill the hosts in order."""
        outermost = min(map(list(mesh).index, axes))
        sizes = list(mesh.values())
        one_host = math.prod(sizes) <= self.ranks_per_host
        aligned = self.ranks_per_host % math.prod(sizes[outermost:]) == 0
        return self.within_host if one_host or aligned else self.between_hosts


_REMARKS = {
    "flops": "a second, in matrix products",
    "memory_bandwidth": "bytes a second",
    "node_latency": "seconds that any node takes",
    "latency": "seconds for each round of a collective",
    "bandwidth": "bytes a second that each rank receives, while all do",
}


def read_cluster(path: PathLike | None) -> Cluster:
    """What the file leaves out keeps its default, and so does all with no file."""
    if path is None:
        return Cluster()
    if not (given := _lowered(read_toml(path, "the cluster"))):
        raise InputError(f"the cluster {path} is empty: `graphshard calibrate` writes one")
    if str(given.get("version")) == "1":  # it lacks only `provider`
        del given["version"]
    check_version(given, f"the cluster {path}", FORMAT_VERSION)
    cluster: Cluster = _changed(Cluster(), given, f"the cluster {path}")
    return cluster


def _lowered(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower().replace("-", "_"): item for key, item in table.items()}


def _changed(defaults: Any, given: Mapping[str, Any], where: str) -> Any:
    known, (least, most) = vars(defaults), _LIMITS
    changes = {}
    for key, item in given.items():
        if key not in known:
            raise InputError(f"{where} has {key!r}, but takes only {', '.join(known)}")
        if isinstance(known[key], Interconnect | Processor):
            if not isinstance(item, dict):
                raise InputError(f"{where} has {key} = {item!r}: make it a table, [{key}]")
            item = _changed(known[key], _lowered(item), f"[{key}] of {where}")
        elif key == "provider":
            if (item := str(item).strip().lower()) not in PROVIDERS:
                raise InputError(f"{where} has {key} = {item!r}: choose {', '.join(PROVIDERS)}")
        elif isinstance(item, str):
            raise InputError(f"{where} has {key} = {item!r}: give a number, with no quotes or unit")
        elif isinstance(known[key], int):
            if type(item) is not int or item < 1:
                raise InputError(f"{where} has {key} = {item!r}: give a whole number from 1 up")
        elif type(item) not in (int, float) or not (
            least <= item <= most or (item == 0 and key.endswith("latency"))
        ):
            raise InputError(
                f"{where} has {key} = {item!r}: give a number from {least:g} to {most:g} "
                f"({_REMARKS[key]})"
            )
        changes[key] = item
    return replace(defaults, **changes)


def write_cluster(path: PathLike, cluster: Cluster, heading: Iterable[str] = ()) -> None:
    document = tomlkit.document()
    for line in heading:
        document.add(tomlkit.comment(line))
    document["version"] = FORMAT_VERSION
    for name, part in asdict(cluster).items():
        if isinstance(part, dict):
            part = {
                key: tomlkit.value(f"{x:.3e}").comment(_REMARKS[key]) for key, x in part.items()
            }
        document[name] = part
    write_toml(path, tomlkit.dumps(document))
