"""The private connections between a caller and the processes that it starts.

A message is a JSON document, which raw bytes may follow. Nothing is ever unpickled.
"""

import hmac
import json
import os
import secrets
import socket
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

INVITATION = "GRAPHSHARD_LINK"  # the variable that tells a process where to connect, and the token
_LENGTH_BYTES = 8
_JOINED_BYTES = 1 << 16  # up to here, a copy is cheaper than a system call for each buffer
_GREETING_SECONDS = 10
# A host that has not answered for 15 s is taken for lost.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}


class Source(ABC):
    """Where messages come from: a `Link`, or a channel between stages."""

    @abstractmethod
    def read_into(self, buffer: memoryview) -> None: ...

    def read(self, length: int) -> bytearray:
        content = bytearray(length)
        self.read_into(memoryview(content))
        return content

    def receive(self) -> Any:
        """The next document."""
        return json.loads(self.read(int.from_bytes(self.read(_LENGTH_BYTES))).decode())


def frame(document: object) -> tuple[bytes, bytes]:
    """What `Source.receive` reads, in its two reads."""
    text = json.dumps(document).encode()
    return len(text).to_bytes(_LENGTH_BYTES), text


class Link(Source):
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.RLock()  # signal handlers send too
        _OPEN.add(connection)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    @classmethod
    def connect(cls, greeting: dict[str, Any]) -> "Link":
        """Follow the invitation in the environment, and remove it from there."""
        address, token = json.loads(os.environ.pop(INVITATION))
        if isinstance(address, str):
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(address)
        else:
            connection = socket.create_connection((address[0], address[1]))
        connection.sendall(token.encode())
        link = cls(connection)
        link.send(greeting)
        return link

    def send(self, document: object, buffers: Sequence[memoryview] = ()) -> None:
        parts: list[Any] = [b"".join(frame(document)), *buffers]
        if sum(map(len, parts)) <= _JOINED_BYTES:
            parts = [b"".join(parts)]
        with self._sending:
            for part in parts:
                rest = memoryview(part)
                while rest:  # not sendall, whose timeout covers the whole of a large array
                    rest = rest[self.socket.send(rest) :]

    def read_into(self, buffer: memoryview) -> None:
        """Raises ConnectionError if the other end has gone."""
        while buffer:
            if not (count := self.socket.recv_into(buffer)):
                raise ConnectionError("the link is closed")
            buffer = buffer[count:]

    def fileno(self) -> int:
        return self.socket.fileno()

    def hang_up(self) -> None:
        """End the link, and wake any thread that waits on it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class Listener:
    """Listens on a socket file or on an IP address, and admits only who has its token."""

    def __init__(self, place: Path | str) -> None:
        if isinstance(place, Path):
            self._socket = socket.create_server(str(place), family=socket.AF_UNIX, backlog=4096)
        else:
            self._socket = socket.create_server((place, 0), backlog=4096)
        _OPEN.add(self._socket)
        self._token = secrets.token_hex()
        self.invitation = json.dumps([self._socket.getsockname(), self._token])

    def accept(self, seconds: float) -> tuple[Link, dict[str, Any]] | None:
        """The next link and its greeting, if one comes in time."""
        self._socket.settimeout(seconds)
        try:
            link = Link(self._socket.accept()[0])
        except TimeoutError:
            return None
        with suppress(OSError):
            link.socket.settimeout(_GREETING_SECONDS)
            if hmac.compare_digest(link.read(len(self._token)), self._token.encode()):
                greeting = link.receive()
                link.socket.settimeout(None)
                return link, greeting
        link.socket.close()
        return None

    def close(self) -> None:
        self._socket.close()


def _close_in_child() -> None:
    """Ranks end when their link does, so a fork of the caller must not hold it open."""
    for connection in list(_OPEN):
        connection.close()


_OPEN: weakref.WeakSet[socket.socket] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_in_child)
