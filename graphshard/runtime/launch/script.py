"""Runs a script as `python script.py` does, but lets a rank that fails exit at once.

MPI's finalization waits for every rank, so a rank that failed would hang there while the others
wait for it in a collective.
"""

import os
import runpy
import sys
import traceback
from pathlib import Path


def main() -> None:
    del sys.argv[0]
    script = sys.argv[0]
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as request:
        if request.code in (None, 0):
            raise
        if not isinstance(request.code, int):
            print(request.code, file=sys.stderr)
        _fail(request.code if isinstance(request.code, int) else 1)
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != script:
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        _fail(1)


def _fail(status: int) -> None:
    if "mpi4py.MPI" in sys.modules or "graphshard.runtime.comm.torch_transport" in sys.modules:
        os._exit(status)
    sys.exit(status)


if __name__ == "__main__":
    main()
