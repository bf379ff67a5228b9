"""One rank: its place in the mesh, its transport and its onnxruntime."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from graphshard.format.stages import AXIS, on_stage, stage_of
from graphshard.runtime.comm.group import Group
from graphshard.runtime.comm.transport import Transport
from graphshard.runtime.engine import Engine
from graphshard.runtime.launch import cores
from graphshard.runtime.launch.joining import prepare_mpi, unreachable
from graphshard.runtime.launch.launcher import Launcher
from graphshard.runtime.options import Options
from graphshard.runtime.providers import PROVIDERS
from graphshard.runtime.timeline import Timeline
from graphshard.sharding import Mesh


class Rank:
    """All ranks make theirs together."""

    def __init__(
        self, mesh: Mesh, transport: Transport, options: Options, *, started: bool
    ) -> None:
        self.mesh = mesh
        self.transport = transport
        self.number = transport.rank
        self.stage = stage_of(mesh, self.number)
        self.started = started  # by graphshard, whose own process this then is
        self.timeline = Timeline()
        #: How to take back what the present call has changed, should any rank refuse it.
        self.undo: list[Callable[[], object]] = []
        self._members: dict[tuple[str, ...], tuple[int, ...]] = {}

        host, own = os.uname().nodename, cores.available_cores()
        places = self.share([host, own])
        on_host = [theirs for other, theirs in places if other == host]
        self.local_number = sum(other == host for other, _ in places[: self.number])
        threads = options.threads or cores.default_threads(own, on_host)
        provider = PROVIDERS[options.provider](self.local_number)
        # The threads of gloo and of an accelerator's driver would crowd a pinned rank's cores.
        if started and (options.transport, options.provider) == ("mpi", "cpu"):
            cores.pin(on_host, self.local_number, threads)
        self.engine = Engine(
            provider, threads, options.custom_ops, options.session_settings, owns_process=started
        )
        changed = options.session_settings.attributes if options.session_settings else {}
        #: Whether a failed run's memory stays allocated, and unused until the next run.
        self.has_arena = bool(changed.get("enable_cpu_mem_arena", True))

    def commit(self) -> None:
        """All ranks have finished the last call."""
        self.undo.clear()
        self.transport.settle()

    def roll_back(self) -> None:
        """Be as before the last call, which some rank has refused. The transport is reset."""
        while self.undo:
            self.undo.pop()()

    def group(self, axes: Sequence[str]) -> Group:
        """This rank's group along `axes`. All ranks ask for new axes together."""
        if (axes := tuple(axes)) not in self._members:
            self._members[axes] = self.mesh.group(self.number, axes)
        return self.transport.group((self.mesh, axes), self._members[axes])

    def among(self, stages: Sequence[int]) -> Group:
        """The ranks of `stages` that have this one's place on the other axes, in that order.

        All ranks ask for new stages together. One of another stage gets a group of itself alone.
        """
        members = [on_stage(self.mesh, self.number, stage) for stage in stages]
        own = members if self.stage in stages else [self.number]
        return self.transport.group((self.mesh, AXIS, *stages), own)

    def share(self, document: object) -> list[Any]:
        """Every rank's JSON document."""
        return self.transport.everyone.share(document)


@cache
def connect(launcher: Launcher, transport: str) -> Transport:
    """This process's transport among the ranks of `launcher`."""
    if transport == "torch":
        from graphshard.runtime.comm.torch_transport import TorchTransport

        return TorchTransport(launcher, lambda: connect(launcher, "mpi"))
    prepare_mpi(launcher)
    from graphshard.runtime.comm.mpi_transport import MpiTransport

    mpi = MpiTransport(outlives_ranks=launcher.name == "srun")
    if mpi.size != launcher.size:
        raise unreachable(launcher, f"but MPI sees {mpi.size}")
    return mpi
