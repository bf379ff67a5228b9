"""A file that is read a piece at a time, and so must stay as it was when it was first seen."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from io import BufferedReader
from pathlib import Path

from graphshard.errors import InputError
from graphshard.format.weights import checksum_of


class SourceFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp: tuple[int, ...] | None = None
        self._held: BufferedReader | None = None
        self._checksum: str | None = None
        with suppress(OSError):  # it need not be there unless it is read
            self._stamp = _stamp(path.stat())

    def keep(self, holder: ExitStack | None) -> None:
        """From now on only other content is a change. With a `holder`, which keeps the file open,
        its name may also be removed or given to another file."""
        if holder:
            with self._errors():
                self._held = holder.enter_context(self.path.open("rb"))
        with self.opened() as file:
            self._checksum = checksum_of(file)

    def check(self) -> None:
        with self.opened():
            pass

    @contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        with (
            self._errors(),
            nullcontext(self._held) if self._held else self.path.open("rb") as file,
        ):
            if (stamp := _stamp(os.fstat(file.fileno()))) != self._stamp:
                file.seek(0)
                if not self._checksum or checksum_of(file) != self._checksum:
                    raise InputError(
                        f"{self.path} was changed or cut short while in use: "
                        "put it back as it was, or start again"
                    )
                self._stamp = stamp
            yield file

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
