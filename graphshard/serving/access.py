"""Where the server listens, and who may call it."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from graphshard.errors import InputError
from graphshard.serving.protocol import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+?)\.?)(?::\d*)?")


class Address(NamedTuple):
    host: str
    family: socket.AddressFamily
    resolved: tuple[Any, ...]

    @classmethod
    def resolve(cls, host: str, port: int) -> "Address":
        if not 0 <= port < 2**16:
            raise InputError(f"--port is {port}: give 1 to 65535, or 0 for any free one")
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InputError(f"--host {host!r} is no address: {error}") from None
        family, *_, resolved = min(found, key=lambda each: each[0])  # IPv4 first
        return cls(host, family, resolved)

    def bind(self) -> socket.socket:
        """It does not listen yet: clients are refused until the model is loaded."""
        listener = socket.socket(self.family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(self.resolved)
        except OSError as error:
            listener.close()
            where = f"port {self.resolved[1]} of {self.host}"
            raise InputError(f"cannot listen on {where}: {error.strerror}") from None
        return listener


class AccessPolicy:
    def __init__(self, address: Address, key: str | None) -> None:
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            raise InputError("--api-key must be printable ASCII without spaces, and not empty")
        self._is_local = _is_loopback(address.resolved[0])
        if not (self._is_local or key):
            raise InputError(f"other machines can reach --host {address.host}: give an --api-key")
        self._key, self._names = key, {"localhost", address.host.lower()}

    def check(self, headers: Mapping[str, str], *, needs_key: bool) -> None:
        # A browser sends one of these with all that a page asks for; an address bar sends "none".
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "web pages may not call this server", "forbidden_origin")
        if self._has_key(headers.get("authorization", "")):
            return
        if self._key and needs_key:
            raise ApiError(401, "send the key as `Authorization: Bearer KEY`", "invalid_api_key")
        # By DNS rebinding a page's own name leads here, but that name stays in the header.
        if self._is_local and not self._is_own(headers.get("host", "")):
            message = "the Host header must name this machine's loopback, such as localhost"
            raise ApiError(403, message, "forbidden_host")

    def _has_key(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        if not self._key or scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(given.strip().encode(), self._key.encode())

    def _is_own(self, host: str) -> bool:
        match = _HOST.fullmatch(host.lower())
        name = match[1] or match[2] if match else ""
        return name in self._names or _is_loopback(name)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
