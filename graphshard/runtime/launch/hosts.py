"""Hostfiles, and the addresses by which hosts reach each other."""

import re
import socket
from pathlib import Path

from graphshard.errors import InputError

LOOPBACK = "127.0.0.1"
_MAX_HOSTFILE_BYTES = 1 << 20
_LINE = re.compile(r"(\w[\w.-]*)(?:(?:\s*:\s*|\s+slots\s*=\s*)(\d{1,9}))?", re.IGNORECASE)


def place_ranks(hostfile: str, ranks: int) -> dict[str, int]:
    """How many ranks each host takes. They fill the hosts in the order of the file."""
    slots = _read_hostfile(Path(hostfile))
    if sum(slots.values()) < ranks:
        raise InputError(
            f"{hostfile} has slots for {sum(slots.values())} of the {ranks} ranks: "
            "add hosts, or write HOST:SLOTS"
        )
    placed: dict[str, int] = {}
    for host, count in slots.items():
        if count := min(count, ranks):
            placed[host] = count
            ranks -= count
    return placed


def address_towards(host: str) -> str:
    """This host's address on the way to `host`. Sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))
        except OSError as error:
            raise InputError(f"cannot reach the host {host!r}: {error.strerror}") from None
        return str(probe.getsockname()[0])


def is_this_host(host: str) -> bool:
    own = address_towards(host)
    return own == LOOPBACK or own == socket.gethostbyname(host)


def _read_hostfile(path: Path) -> dict[str, int]:
    try:
        if path.stat().st_size > _MAX_HOSTFILE_BYTES:
            raise InputError(f"the hostfile {path} is over the limit of 1 MB")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the hostfile {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"the hostfile {path} is not UTF-8 text") from None
    slots: dict[str, int] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if entry := line.partition("#")[0].strip():
            if not (found := _LINE.fullmatch(entry)):
                raise InputError(
                    f"{path}, line {number}: write HOST, HOST:SLOTS or HOST slots=SLOTS, "
                    f"not {entry!r}"
                )
            host = found[1].lower()
            slots[host] = slots.get(host, 0) + int(found[2] or 1)
    return slots
