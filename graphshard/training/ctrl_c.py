"""Ctrl-C during a run, which waits until what has been learnt is written."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

from graphshard.format.files import PathLike, is_stream
from graphshard.runtime.launch.launcher import is_writer

BY_CTRL_C = "by Ctrl-C"
_NOTICE = b"\nstopping after this step, to save it; Ctrl-C again quits at once\n"


class CtrlC:
    """Notes the first. A program that has its own handler keeps it."""

    def __init__(self) -> None:
        self.pressed = False

    def __enter__(self) -> Self:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        if signal.getsignal(signal.SIGINT) == self._note:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _note(self, number: int, frame: object) -> None:
        self.pressed = True
        self.__exit__()
        if is_writer():
            with suppress(OSError):
                os.write(2, _NOTICE)  # `sys.stderr` may be in the middle of a write


def unfinished(path: PathLike, step: int) -> Path:
    """Where an interrupted run writes, so that it replaces no finished one.

    >>> unfinished("out/tuned.onnx", 12).as_posix()
    'out/tuned.step-12.onnx'
    >>> unfinished("/dev/null", 12).as_posix()
    '/dev/null'
    """
    path = Path(path)
    return path if is_stream(path) else path.with_stem(f"{path.stem}.step-{step}")
