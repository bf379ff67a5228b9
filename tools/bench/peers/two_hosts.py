"""graphshard on two hosts of one core each, whose ranks talk over TCP."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tools.bench.peers import sharded
from tools.bench.row import Run
from tools.hosts import Hosts


@contextmanager
def decode(model: Path, prompt: list[int], count: int) -> Iterator[Run]:
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        hosts = Hosts(root, cleanup, cores=sorted(os.sched_getaffinity(0)))
        work = json.dumps([str(model), prompt, count, str(hosts.hostfile)])
        command = [sys.executable, "-m", __name__, work]
        caller = cleanup.enter_context(hosts.start(*command, stdin=subprocess.PIPE, stderr=None))

        def run() -> Any:
            assert caller.stdin and caller.stdout
            print(file=caller.stdin, flush=True)
            return json.loads(caller.stdout.readline())

        run()  # it has loaded
        yield run


def _serve(model: str, prompt: list[int], count: int, hostfile: str) -> None:
    """On the first host: a run for each line."""
    with sharded.decode(Path(model), prompt, count, hostfile=hostfile) as run:
        for _ in sys.stdin:
            print(json.dumps(run()), flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
