"""How ranks are run: the keyword arguments that Session, Trainer and the commands share."""

import numbers
from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.runtime.comm.transport import DEFAULT_TIMEOUT
from graphshard.runtime.launch.launcher import find_launcher
from graphshard.runtime.providers import PROVIDERS, Cuda

TRANSPORTS = ("mpi", "torch")
MAX_THREADS = 4096
MAX_TIMEOUT = 2_000_000  # seconds; poll takes its milliseconds in 32 bits


@dataclass(frozen=True)
class Options:
    threads: int | None  # None shares out the host's cores
    provider: str
    transport: str
    timeout: float
    hostfile: str | None

    @classmethod
    def checked(
        cls,
        *,
        threads: int | None = None,
        provider: str | None = None,
        transport: str | None = None,
        timeout: float | None = None,
        hostfile: PathLike | None = None,
    ) -> "Options":
        """The options that a user gave, with the default for each None."""
        if threads is not None and not (
            isinstance(threads, numbers.Integral) and 1 <= threads <= MAX_THREADS
        ):
            raise InputError(f"--threads is {threads!r}: give a number from 1 to {MAX_THREADS:,}")
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
            raise InputError(f"--timeout is {timeout!r}: give a number of seconds above 0")
        provider = _choice("--provider", provider or "cpu", PROVIDERS)
        if not hostfile:  # the provider need be only on the hosts of the ranks
            PROVIDERS[provider]()
        transport = choose_transport(transport, provider)
        if hostfile and (launcher := find_launcher()):
            raise InputError(f"{launcher.name} has placed the ranks already: leave out --hostfile")
        return cls(
            threads and int(threads),
            provider,
            transport,
            float(min(timeout or DEFAULT_TIMEOUT, MAX_TIMEOUT)),
            str(hostfile) if hostfile else None,
        )


def choose_transport(transport: str | None, provider: str | None) -> str:
    launcher = find_launcher()
    on_cuda = str(provider).strip().lower() == Cuda.name
    usual = "torch" if on_cuda else launcher.transport if launcher else "mpi"
    transport = _choice("--transport", transport or usual, TRANSPORTS)
    if transport == "torch" and not find_spec("torch"):
        raise InputError(
            "the torch transport needs torch: run `pip install torch`, or use --transport mpi"
        )
    return transport


def _choice(flag: str, given: str, choices: Collection[str]) -> str:
    if (name := str(given).strip().lower()) not in choices:
        raise InputError(f"{flag} is {given!r}: choose one of {', '.join(choices)}")
    return name
