import signal
import sys
from unittest import mock

import pytest

from graphshard.cli import main


def call(*args):
    """A command's exit status. It runs in this process, which is much quicker than starting one."""
    with (
        mock.patch.object(signal, "signal", lambda number, handler: signal.getsignal(number)),
        mock.patch.object(sys, "argv", ["graphshard", *map(str, args)]),
        pytest.raises(SystemExit) as exit_,
    ):
        main()
    return exit_.value.code
