"""Ranks that graphshard starts for a plain script, and drives over a link to each."""

import os
import selectors
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from graphshard.errors import InputError, RunError
from graphshard.runtime.comm.transport import DEFAULT_TIMEOUT
from graphshard.runtime.launch.job import Job, module_path
from graphshard.runtime.options import Options
from graphshard.runtime.rpc.declared import result_of
from graphshard.runtime.rpc.failure import Failure, FailureKind, first_cause
from graphshard.runtime.values import Array
from graphshard.runtime.wire import messages
from graphshard.sharding import Mesh

_TUNING = {
    # glibc would return each collective's buffers to the system, and fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    # Huge pages: with small ones, each run's weights push all else out of the TLB.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_LAST_LINES = 20
_LARGE_REPLY = 1 << 22  # bytes, from which each rank's are read on a thread of their own
_OBITUARY_SECONDS = 5  # how long to wait for word of why a link broke


class StartedRanks:
    def __init__(
        self, factory: Callable[..., object], arguments: Sequence[Any], mesh: Mesh, options: Options
    ) -> None:
        output = self._output = deque[str](maxlen=_LAST_LINES)
        self._job = Job(
            mesh.size,
            options.transport,
            options.hostfile,
            lambda rank, _, line: output.append(f"[{rank}] {line}"),
        )
        self._close = weakref.finalize(self, self._job.close)
        self._calling = threading.Lock()
        self._timeout = options.timeout
        self._resets = 0
        self.closed = False
        worker = [sys.executable, "-P", "-m", "graphshard.runtime.rpc.worker"]
        settings = {name: os.environ.get(name, value) for name, value in _TUNING.items()}
        # numpy's BLAS would start a thread for each core, though a rank never uses it.
        settings |= {"PYTHONPATH": module_path(), "OPENBLAS_NUM_THREADS": "1"}
        try:
            self._links = self._job.start(worker, settings, linked=True)
        except RunError as error:
            raise self._with_output(str(error)) from None
        recipe = [factory.__module__, factory.__qualname__, arguments, dict(mesh), options]
        try:
            self._ask("open", recipe, max(options.timeout, DEFAULT_TIMEOUT))  # loading is slow
        except InputError:
            self.close()
            raise

    def call(self, method: Callable[..., Any], *arguments: object, fingerprint: str = "") -> Any:
        with self._calling:
            if self.closed:
                raise RunError("the ranks are closed")
            name = method.__name__
            result = self._ask(name, [name, arguments, self._resets], self._timeout)
        return result_of(method, result)

    def tell(self, method: Callable[..., None], *arguments: object) -> None:
        with self._calling, suppress(OSError):  # the next call reports a broken link
            message = messages.encode([method.__name__, arguments, None])
            for link in self._links:
                link.send(*message)

    def close(self) -> None:
        self.closed = True
        self._close()

    def _ask(self, title: str, request: object, timeout: float) -> Any:
        message = messages.encode(request)
        try:
            result, failures = self._converse(title, message, timeout)
        except BaseException:
            self.close()
            raise
        if not failures:
            return result
        error = first_cause(failures, len(self._links))
        if isinstance(error, InputError) and all(f.kind != FailureKind.STALLED for f in failures):
            self._resets += 1
        else:
            self.close()
        raise error

    def _converse(
        self, title: str, message: tuple[Any, list[memoryview]], timeout: float
    ) -> tuple[Any, list[Failure]]:
        """Send `message` to all ranks. Returns rank 0's result, and the failures."""
        rank = 0
        replies: dict[int, Any] = {}
        large: dict[int, Future[Any]] = {}
        wholes: dict[str, Array] = {}
        deadline = None  # the work may take any time, but ranks finish it together
        try:
            for rank, link in enumerate(self._links):  # noqa: B007 (an error names the rank)
                if link.socket.gettimeout() != timeout:
                    link.socket.settimeout(timeout)
                link.send(*message)
            with selectors.PollSelector() as waiting:
                for rank, link in enumerate(self._links):
                    waiting.register(link, selectors.EVENT_READ, rank)
                while late := waiting.get_map():
                    if not (ready := waiting.select(deadline and deadline - time.monotonic())):
                        rank = min(key.data for key in late.values())
                        raise TimeoutError
                    rank = ready[0][0].data
                    link = self._links[rank]
                    waiting.unregister(link)
                    deadline = deadline or time.monotonic() + timeout
                    document, length = link.receive()
                    if length >= _LARGE_REPLY:
                        large[rank] = _in_thread(partial(messages.decode, document, link, wholes))
                        continue
                    _, failure = replies[rank] = messages.decode(document, link, wholes)
                    if failure and Failure(*failure).kind in (FailureKind.RUN, FailureKind.STALLED):
                        break
            for rank, reading in large.items():
                replies[rank] = reading.result()
        except OSError as error:
            if isinstance(error, TimeoutError) and error.errno is None:
                raise RunError(
                    f"rank {rank} has not answered `{title}` within {timeout:g} s (see --timeout)"
                ) from None
            self._job.ended.wait(_OBITUARY_SECONDS)
            raise self._with_output(self._job.failure or f"lost contact with rank {rank}") from None
        failures = [Failure(*failure) for _, failure in replies.values() if failure]
        return None if failures else replies[0][0], failures

    def _with_output(self, message: str) -> RunError:
        return RunError("\n".join([message, *self._output]))


def _in_thread(work: Callable[[], Any]) -> Future[Any]:
    """A ThreadPoolExecutor would refuse a caller whose main thread has ended."""
    future = Future[Any]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="graphshard reader", daemon=True).start()
    return future
