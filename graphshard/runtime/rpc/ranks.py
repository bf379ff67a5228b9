"""An object that lives on every rank, whether graphshard starts the ranks or joins them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar, TypeVarTuple

from graphshard.runtime.launch.launcher import find_launcher
from graphshard.runtime.options import Options, choose_transport
from graphshard.runtime.rank import Rank
from graphshard.runtime.rpc.joined import JoinedRanks, world
from graphshard.runtime.rpc.started import StartedRanks
from graphshard.sharding import Mesh

Resident = TypeVar("Resident", covariant=True)
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Ranks(Protocol[Resident]):
    """Arguments and results are JSON's types, arrays, paths, tuples and dataclasses, nested at
    will. They arrive as the types that the method declares. On started ranks, a result that is a
    list may also hold a `messages.ArrayPart` of an array.

    An InputError on any rank is raised in the caller, and leaves the ranks usable. After a
    RunError or an interrupt they may be `closed`.
    """

    closed: bool

    def call(
        self,
        method: Callable[[Resident, *Arguments], Result],
        *arguments: *Arguments,
        fingerprint: str = "",
    ) -> Result:
        """Call `method` on every rank. Returns rank 0's result, or under a launcher this rank's.

        Under a launcher, ranks whose `fingerprint` of the arguments differs are refused.
        """

    def tell(self, method: Callable[[Resident, *Arguments], None], *arguments: *Arguments) -> None:
        """Call a method that neither communicates nor fails, and do not wait for it."""

    def close(self) -> None: ...


def open_ranks(
    factory: Callable[[Rank, *Arguments], Resident],
    *arguments: *Arguments,
    mesh: Mesh,
    options: Options,
    fingerprint: str = "",
) -> Ranks[Resident]:
    """Make `factory(rank, *arguments)` on every rank. It is a class that they can import."""
    if launcher := find_launcher():
        return JoinedRanks(launcher, factory, arguments, mesh, options, fingerprint)
    return StartedRanks(factory, arguments, mesh, options)


@contextmanager
def checking(transport: str | None, provider: str | None = None) -> Iterator[None]:
    """Goes around the checks that come before `open_ranks` or a `call`.

    Under a launcher, an error within it on one rank is raised on all, so that none is left waiting.
    """
    try:
        yield
    except Exception as error:
        if launcher := find_launcher():
            world(launcher, choose_transport(transport, provider)).refuse(error)
        raise
