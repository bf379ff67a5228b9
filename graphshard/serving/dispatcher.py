"""Between many requests and one batcher: the queue, the loop of steps, and the ranks' health."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from graphshard.serving.metrics import Metrics
from graphshard.serving.protocol import ApiError

_PING_SECONDS = 0.5
_LONGEST_PAUSE = 30  # seconds between tries to start the ranks
_log = logging.getLogger("graphshard.serve")


class AnyBatcher(Protocol):
    """As `Batcher`. An update has an `id`, and a sequence's last a `finish_reason` or `error`."""

    max_batch: int

    def add(self, request: Any, /) -> int: ...
    def cancel(self, id: int, /) -> None: ...
    def step(self) -> Sequence[Any]: ...


class Ticket:
    """One HTTP request's place in the queue. Its updates wait here, however slow its client is."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher
        self._ids: list[int] = []
        self._awaited: set[int] = set()  # indices whose last update has not been taken
        self.unfinished = 0  # sequences in the batcher
        self.inbox = asyncio.Queue[tuple[int, Any] | ApiError]()

    def submit(self, requests: Sequence[Any]) -> None:
        for index, request in enumerate(requests):
            self._ids.append(self._dispatcher.add(request, self, index))
            self._awaited.add(index)

    def cancel(self, *indices: int) -> None:
        for index in indices or list(self._awaited):
            self._awaited.discard(index)
            self._dispatcher.remove(self._ids[index])

    async def updates(self) -> AsyncIterator[tuple[int, Any]]:
        """Each with the index of its sequence, until all have ended."""
        while self._awaited:
            if isinstance(item := await self.inbox.get(), ApiError):
                raise item
            index, update = item
            if index in self._awaited:
                if update.error:
                    raise ApiError.of(update.error)
                if update.finish_reason:
                    self._awaited.remove(index)
                yield item


class Dispatcher:
    """All but the batcher's steps happens on the event loop, so nothing here needs a lock."""

    def __init__(
        self, batcher: AnyBatcher, ping: Callable[[], object], max_queue: int, metrics: Metrics
    ) -> None:
        """`ping` raises if a rank has died, and the next time starts the ranks again."""
        self._batcher, self._ping, self._metrics = batcher, ping, metrics
        self._places = batcher.max_batch + max_queue
        self._holders: set[Ticket] = set()
        self._sequences: dict[int, tuple[Ticket, int]] = {}
        self._added = asyncio.Event()
        self._failure: str | None = None
        metrics.up.set_function(lambda: self._failure is None)
        metrics.running.set_function(lambda: min(len(self._sequences), batcher.max_batch))
        metrics.waiting.set_function(lambda: max(len(self._sequences) - batcher.max_batch, 0))

    def check_health(self) -> None:
        if self._failure is not None:
            raise self._outage()

    @contextmanager
    def ticket(self) -> Iterator[Ticket]:
        """However its block is left, the request's slots are free afterwards."""
        self.check_health()
        if len(self._holders) >= self._places:
            message = f"{self._places} requests are running or waiting: try again later"
            raise ApiError(429, message, "queue_full")
        self._holders.add(ticket := Ticket(self))
        try:
            yield ticket
        finally:
            ticket.cancel()
            self._holders.discard(ticket)

    def add(self, request: Any, ticket: Ticket, index: int) -> int:
        self.check_health()
        self._sequences[number := self._batcher.add(request)] = ticket, index
        ticket.unfinished += 1
        self._added.set()
        return number

    def remove(self, number: int) -> None:
        if found := self._sequences.pop(number, None):
            self._batcher.cancel(number)
            ticket = found[0]
            ticket.unfinished -= 1
            if not ticket.unfinished:  # its client may take its time to read the rest
                self._holders.discard(ticket)

    async def run(self) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "graphshard steps")
        try:
            while True:
                try:
                    if self._sequences:
                        self._deliver(await loop.run_in_executor(thread, self._batcher.step))
                        await asyncio.sleep(0)  # a stop text cancels before the next step
                    elif not await self._is_added_soon():
                        await loop.run_in_executor(thread, self._ping)
                except Exception as error:
                    self._fail(error)
                    await self._restart(thread)
        finally:
            thread.shutdown(wait=False)

    async def _is_added_soon(self) -> bool:
        self._added.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(_PING_SECONDS):
                await self._added.wait()
        return self._added.is_set()

    def _deliver(self, updates: Sequence[Any]) -> None:
        for update in updates:
            if found := self._sequences.get(update.id):
                ticket, index = found
                ticket.inbox.put_nowait((index, update))
                if update.finish_reason or update.error:
                    self.remove(update.id)

    def _fail(self, error: Exception) -> None:
        _log.error("the ranks have failed, and are started again: %s", error)
        self._failure = str(error).partition("\n")[0]
        for ticket in {ticket for ticket, _ in self._sequences.values()}:
            ticket.inbox.put_nowait(self._outage())
        for number in list(self._sequences):
            self.remove(number)

    async def _restart(self, thread: ThreadPoolExecutor) -> None:
        pause = 1
        while self._failure is not None:
            try:
                await asyncio.get_running_loop().run_in_executor(thread, self._ping)
                self._failure = None
            except Exception as error:
                _log.error("the ranks did not start, next try in %d s: %s", pause, error)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        self._metrics.restarts.inc()
        _log.warning("the ranks are up again")

    def _outage(self) -> ApiError:
        return ApiError(503, f"the ranks are starting again: {self._failure}", "ranks_restarting")
