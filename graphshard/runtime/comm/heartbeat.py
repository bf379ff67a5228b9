"""Tells a rank that has died from one that is still at work, where the launcher does not.

MPI's finalization waits for every rank. srun lets the others live on when one is killed.
"""

import atexit
import math
import sys
import threading
import time
from array import array

from mpi4py import MPI

_INTERVAL = 0.5  # seconds between two beats
_NAP = 0.05


class Heartbeat:
    """A thread on each rank meets the others' again and again, until all are exiting."""

    def __init__(self) -> None:
        #: The seconds of silence after which the job is aborted.
        self.patience = math.inf
        self._comm, self._exiting = MPI.COMM_WORLD.Dup(), threading.Event()
        self._thread = threading.Thread(target=self._beat, name="graphshard pulse", daemon=True)
        self._thread.start()
        atexit.register(self._stop)
        # A script may finalize MPI itself, which starts by deleting this attribute.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=self._stop), None)

    def _stop(self, *_: object) -> None:
        self._exiting.set()
        self._thread.join()

    def _beat(self) -> None:
        all_exit = array("i", [False])
        while not all_exit[0]:
            all_exit[0] = self._exiting.wait(_INTERVAL)
            meeting, silence = self._comm.Iallreduce(MPI.IN_PLACE, all_exit, MPI.MIN), 0.0
            while not meeting.Test():
                time.sleep(_NAP)
                silence += _NAP  # not by the clock, which goes on while a job is suspended
                if silence > self.patience + _INTERVAL:
                    self._abort()

    def _abort(self) -> None:
        print(
            f"error: rank {self._comm.rank} is exiting, but another rank has given no sign of "
            f"life for {self.patience:g} s (see --timeout)",
            file=sys.stderr,
            flush=True,
        )
        MPI.COMM_WORLD.Abort(1)
