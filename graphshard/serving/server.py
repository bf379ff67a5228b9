"""The process: uvicorn and the dispatcher on one event loop, until a signal."""

import asyncio
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from graphshard.serving.access import AccessPolicy
from graphshard.serving.app import Service, make_app
from graphshard.serving.dispatcher import Dispatcher
from graphshard.serving.metrics import Metrics

_DRAIN_SECONDS = 120


class _DrainingServer(uvicorn.Server):
    """uvicorn's own raises the signal again afterwards, as if the drain had been a failure."""

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True


def run(
    service: Service,
    ping: Callable[[], object],
    policy: AccessPolicy,
    max_queue: int,
    listener: socket.socket,
    on_ready: Callable[[str], object],
) -> None:
    metrics = Metrics()
    dispatcher = Dispatcher(service.batcher, ping, max_queue, metrics)
    config = uvicorn.Config(
        make_app(service, dispatcher, policy, metrics),
        interface="asgi3",
        http="h11",  # it limits the size of headers
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # a URL may hold anything
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients keep theirs, so that they close first
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )

    async def main() -> None:
        stepping = asyncio.create_task(dispatcher.run())
        listener.listen(config.backlog)
        host, port, *_ = listener.getsockname()
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        asyncio.get_running_loop().call_soon(on_ready, url)  # once the signals are handled
        await _DrainingServer(config).serve([listener])
        stepping.cancel()

    asyncio.run(main())
