"""How ranks are run: the keyword arguments that Session, Trainer and the commands share."""

import numbers
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.runtime.comm.transport import DEFAULT_TIMEOUT
from graphshard.runtime.engine import SessionSettings
from graphshard.runtime.launch.launcher import find_launcher
from graphshard.runtime.providers import PROVIDERS, Cuda

Libraries = PathLike | Sequence[PathLike]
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
    custom_ops: tuple[str, ...] = ()  # libraries, by their absolute paths
    session_settings: SessionSettings | None = None

    @classmethod
    def checked(
        cls,
        *,
        threads: int | None = None,
        provider: str | None = None,
        transport: str | None = None,
        timeout: float | None = None,
        hostfile: PathLike | None = None,
        custom_ops: Libraries | None = None,
        session_settings: SessionSettings | None = None,
    ) -> "Options":
        """The options that a user gave, with the default for each None."""
        if threads is not None and not (
            isinstance(threads, numbers.Integral) and 1 <= threads <= MAX_THREADS
        ):
            raise InputError(f"--threads is {threads!r}: give a number from 1 to {MAX_THREADS:,}")
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
            raise InputError(f"--timeout is {timeout!r}: give a number of seconds above 0")
        provider = checked_choice("--provider", provider or "cpu", PROVIDERS)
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
            find_libraries(custom_ops, here=not hostfile),
            session_settings,
        )


def find_libraries(given: Libraries | None, *, here: bool = True) -> tuple[str, ...]:
    """Absolute paths, so that no search path has a say in what is loaded."""
    listed = [given] if isinstance(given, str | os.PathLike) else given or ()
    paths = dict.fromkeys(Path(each).expanduser().absolute() for each in listed)
    for path in paths:
        if here and not path.is_file():
            raise InputError(f"cannot load the custom ops in {path}: there is no such file")
    return tuple(map(str, paths))


def choose_transport(transport: str | None, provider: str | None) -> str:
    launcher = find_launcher()
    on_cuda = str(provider).strip().lower() == Cuda.name
    usual = "torch" if on_cuda else launcher.transport if launcher else "mpi"
    transport = checked_choice("--transport", transport or usual, TRANSPORTS)
    if transport == "torch" and not find_spec("torch"):
        raise InputError(
            "the torch transport needs torch: run `pip install torch`, or use --transport mpi"
        )
    return transport


def checked_choice(flag: str, given: str, choices: Collection[str]) -> str:
    if (name := str(given).strip().lower()) not in choices:
        raise InputError(f"{flag} is {given!r}: choose one of {', '.join(choices)}")
    return name
