"""A contender in processes of its own, which wait on a pipe between its turns."""

import multiprocessing
import os
import re
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tools.bench.row import BenchError, Contender, SelfTimed

IDLE_WINDOW, IDLE_PATIENCE, EXIT_PATIENCE = 0.05, 10, 10  # seconds


class Running:
    """A contender that has loaded its model."""

    def __init__(self, name: str, pipes: list[Connection], pids: list[int]) -> None:
        self._name, self._pipes, self._pids = name, pipes, pids
        self._answers()
        tree = self._tree()
        self._loading_peak = max(_status(process, "VmHWM") for process in tree)
        self._loaded = {process: _status(process, "VmRSS") for process in tree}
        for process in tree:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets VmHWM

    def run(self, count: int, untimed: int = 0, fetch: bool = False) -> tuple[float, list[Any]]:
        """The median seconds of `count` runs, and the outputs of the last if `fetch` is set."""
        for rank, pipe in enumerate(self._pipes):
            pipe.send((untimed + count, fetch and rank == 0))
        answers = self._answers()
        self._await_idle()
        return max(statistics.median(times[untimed:]) for times, _ in answers), answers[0][1]

    def peak_memory(self) -> int:
        """The most bytes that any one process has had resident, loading included."""
        return max(self._loading_peak, *(_status(process, "VmHWM") for process in self._tree()))

    def activation_memory(self) -> int:
        """The most that any one process has grown since it loaded the model."""
        return max(_status(each, "VmHWM") - self._loaded.get(each, 0) for each in self._tree())

    def _answers(self) -> list[Any]:
        answers: dict[object, Any] = {}
        # In any order: a process that fails leaves the others waiting in a collective.
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            ready = wait(waiting)
            try:
                answers |= {pipe: pipe.recv() for pipe in waiting if pipe in ready}
            except (EOFError, ConnectionError):
                raise BenchError(f"{self._name} failed: see its output above") from None
        return [answers[pipe] for pipe in self._pipes]

    def _tree(self) -> list[psutil.Process]:
        roots = map(psutil.Process, self._pids)
        return [process for root in roots for process in (root, *root.children(recursive=True))]

    def _await_idle(self) -> None:
        """Thread pools spin for a while after their work, which would slow the next contender."""
        tree, deadline = self._tree(), time.monotonic() + IDLE_PATIENCE
        while time.monotonic() < deadline:
            before = [process.cpu_times()[:2] for process in tree]
            time.sleep(IDLE_WINDOW)
            if before == [process.cpu_times()[:2] for process in tree]:
                return
        raise BenchError(f"{self._name} still uses the CPU {IDLE_PATIENCE} s after its turn")


@contextmanager
def started(name: str, contender: Contender) -> Iterator[Running]:
    context = multiprocessing.get_context("spawn")
    processes, pipes = [], []
    try:
        for environment in _environments(contender.processes):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(contender, environment, theirs))
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        yield Running(name, pipes, [process.pid or 0 for process in processes])
    finally:
        for pipe in pipes:
            pipe.close()
        for process in processes:
            process.join(EXIT_PATIENCE)
            process.kill()


def _environments(count: int) -> list[dict[str, str]]:
    """What torchrun would give each of several processes, on loopback."""
    if count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address, port = probe.getsockname()
    shared = {
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def _serve(contender: Contender, environment: dict[str, str], pipe: Connection) -> None:
    os.environ.update(environment)
    with contender.start() as run:
        pipe.send(None)
        for count, fetch in _requests(pipe):
            times = []
            for _ in range(count):
                outputs = None  # or the last run's would count as this one's memory
                start = time.perf_counter()
                outputs = run()
                taken = time.perf_counter() - start
                times.append(outputs.seconds if isinstance(outputs, SelfTimed) else taken)
            pipe.send((times, [np.asarray(each) for each in outputs or ()] if fetch else []))


def _requests(pipe: Connection) -> Iterator[tuple[int, bool]]:
    with suppress(EOFError):
        while True:
            yield pipe.recv()


def _status(process: psutil.Process, field: str) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(rf"{field}:\s*(\d+) kB", status)))
