"""Running a user's script on many ranks."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from graphshard.errors import InputError, RunError
from graphshard.format.files import PathLike
from graphshard.runtime.launch.job import Job, signal_name
from graphshard.runtime.launch.launcher import find_launcher
from graphshard.runtime.options import Options
from graphshard.sharding.mesh import MAX_RANKS

_GRACE_AFTER_FAILURE = 3
_GRACE_AFTER_SIGNAL = 30  # time to write a checkpoint
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSING = (signal.SIGUSR1, signal.SIGUSR2)


def launch(
    script: PathLike,
    args: Sequence[str] = (),
    *,
    ranks: int,
    transport: str | None = None,
    hostfile: PathLike | None = None,
) -> None:
    """Run a Python script on `ranks` ranks, and print its output with each line's rank.

    Raises RunError for the first rank that fails, once the others have been ended.
    """
    if not (isinstance(ranks, int) and 1 <= ranks <= MAX_RANKS):
        raise InputError(f"-n is {ranks!r}: give a number of ranks from 1 to {MAX_RANKS:,}")
    if not Path(script).is_file():
        raise InputError(f"cannot run {script}: there is no such file")
    if launcher := find_launcher():
        raise InputError(f"{launcher.name} has started the ranks already: run the script itself")
    options = Options.checked(transport=transport, hostfile=hostfile)
    job = Job(ranks, options.transport, options.hostfile, _print, _GRACE_AFTER_FAILURE)
    starter = Path(__file__).parent / "launch" / "script.py"
    command = [sys.executable, "-u", "-P", str(starter), os.fspath(script), *map(str, args)]
    defaults = {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"}
    try:
        job.start(command, {name: os.environ.get(name, text) for name, text in defaults.items()})
        with _passing_signals(job) as received:
            job.ended.wait()
    finally:
        job.close()
    if job.failure:
        raise RunError(f"stopped by {signal_name(received[0])}" if received else job.failure)


def _print(rank: int, stream: str, line: str) -> None:
    with suppress(BrokenPipeError):
        print(f"[{rank}] {line}", file=getattr(sys, stream), flush=True)


@contextmanager
def _passing_signals(job: Job) -> Iterator[list[int]]:
    """Yields the signals that asked the job to end. A second one ends it at once."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if number in _PASSING:
            job.send_signal(number)
        else:
            job.stop(number, 0 if received else _GRACE_AFTER_SIGNAL)
            received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (*_ENDING, *_PASSING) if in_main_thread else ()
    # Under nohup, SIGHUP stays ignored.
    before = {n: signal.signal(n, handle) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
