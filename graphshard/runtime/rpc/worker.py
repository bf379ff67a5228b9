"""The main loop of a rank that graphshard started. While it waits it uses no CPU."""

import ctypes
import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import msgspec

from graphshard.runtime.comm.transport import Transport
from graphshard.runtime.launch.launcher import Launcher, find_launcher
from graphshard.runtime.options import Options
from graphshard.runtime.rank import Rank, connect
from graphshard.runtime.rpc.declared import arguments_for
from graphshard.runtime.rpc.failure import Failure
from graphshard.runtime.wire import messages
from graphshard.runtime.wire.link import Link
from graphshard.sharding import Mesh


class Worker:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._link = Link.connect({"rank": launcher.rank})
        self._transport: Transport | None = None

    def serve(self) -> None:
        self._answer(partial(self._open, *messages.receive(self._link)))
        while True:
            self._serve_one(*messages.receive(self._link))

    def _serve_one(self, method: str, arguments: list[Any], resets: int | None) -> None:
        if resets is None:
            self._invoke(method, arguments)
        else:
            self._answer(partial(self._call, method, arguments, resets))

    def _open(
        self, module: str, name: str, arguments: list[Any], mesh: dict[str, int], options: Any
    ) -> None:
        options = msgspec.convert(options, Options)
        self._transport = connect(self._launcher, options.transport)
        rank = self._rank = Rank(Mesh(mesh), self._transport, options, started=True)
        resident = getattr(import_module(module), name)
        self._object = resident(rank, *arguments_for(resident.__init__, arguments, skipped=2))
        self._transport.timeout = options.timeout
        with suppress(AttributeError):  # glibc keeps what loading has freed, unless it is told
            ctypes.CDLL(None).malloc_trim(0)

    def _call(self, method: str, arguments: list[Any], resets: int) -> Any:
        if self._rank.transport.resets < resets:
            self._rank.transport.reset()
            self._rank.roll_back()
        self._rank.commit()
        return self._invoke(method, arguments)

    def _invoke(self, name: str, arguments: list[Any]) -> Any:
        method = getattr(type(self._object), name)
        return method(self._object, *arguments_for(method, arguments, skipped=1))

    def _answer(self, work: Callable[[], Any]) -> None:
        try:
            result = work()
            if self._launcher.rank:
                items = result if isinstance(result, list) else []
                result = [item for item in items if isinstance(item, messages.ArrayPart)]
            reply = messages.encode([result, None])
        except Exception as error:
            reply = messages.encode([None, Failure.of(error, self._launcher.rank)])
            if self._transport:
                with suppress(RuntimeError):  # the ranks are cut off from each other
                    self._transport.sound_alarm()
        document, buffers = reply
        self._link.send([document, sum(map(len, buffers))], buffers)


def main() -> None:
    launcher = find_launcher()
    assert launcher
    try:
        Worker(launcher).serve()
    except OSError:  # the caller has gone
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # MPI's finalization would wait for the other ranks


if __name__ == "__main__":
    main()
