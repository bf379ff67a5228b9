"""What must hold before a rank initializes MPI, which would abort or crash in place of an error."""

import ctypes
import math
import os
import shutil
import sys
from contextlib import suppress

from graphshard.errors import InputError
from graphshard.runtime.launch.launcher import STORE_FILE, Launcher, UnjoinedError
from graphshard.runtime.launch.mpi import LIBRARY, ONE_HOST_SETTINGS, MpiLibrary, find_mpi

SHARED_MEMORY = "/dev/shm"
_SHARED_BYTES = 5300 << 10  # what the MPICH wheel takes for each rank
_OPEN_MPI_LIBRARY = "libmpi.so.40"


def prepare_mpi(launcher: Launcher) -> None:
    """Set this process's environment for MPI, or raise why it cannot join the other ranks."""
    if "mpi4py.MPI" in sys.modules:
        return
    env = os.environ
    if launcher.on_one_host:
        env.update(ONE_HOST_SETTINGS | dict(env))
    if env.get("PMI_SIZE") == str(launcher.size) and "OMPI_COMM_WORLD_SIZE" not in env:
        env.pop("PMIX_NAMESPACE", None)  # an outer step's, which MPICH would take for its own
    if "PMIX_NAMESPACE" in env and not _library().has_pmix and LIBRARY not in env:
        with suppress(OSError):  # its mpirun, or its module, puts Open MPI on the loader's path
            ctypes.CDLL(_OPEN_MPI_LIBRARY)
            env[LIBRARY] = _OPEN_MPI_LIBRARY
    if "PMIX_NAMESPACE" in env and not _library().has_pmix:
        raise unreachable(launcher, f"but this {_library().vendor} does not speak its PMIx")
    if lack := shared_memory_lack(launcher):
        raise UnjoinedError(lack)


def unreachable(launcher: Launcher, how: str) -> UnjoinedError:
    """For ranks that MPI cannot connect."""
    protocol = "pmix" if _library().is_open_mpi else "pmi2"
    advice = {
        "torchrun": "use --transport torch",
        "srun": f"use `srun --mpi={protocol}`, or name the cluster's MPI library in {LIBRARY}, "
        "or use --transport torch with MASTER_ADDR and MASTER_PORT",
    }.get(launcher.name, f"name that MPI's library in {LIBRARY}, or use `graphshard launch`")
    return UnjoinedError(f"{launcher.name} started {launcher.size} ranks, {how}: {advice}")


def shared_memory_lack(launcher: Launcher) -> str | None:
    """What is wrong, if MPI would die of SIGBUS on this host."""
    needed = max(launcher.local_size, 1) * _SHARED_BYTES
    # Only under our launcher for one host does no rank take its share before all have looked.
    untaken = needed if STORE_FILE in os.environ else _SHARED_BYTES
    with suppress(OSError):
        usage = shutil.disk_usage(SHARED_MEMORY)
        if usage.total and (usage.total < needed or usage.free < untaken):
            return (
                f"{SHARED_MEMORY} on {os.uname().nodename} has {usage.free >> 20} MB free, and MPI "
                f"needs {math.ceil(needed / 2**20)} MB: free some, enlarge it (docker's "
                "--shm-size), or use --transport torch"
            )
    return None


def _library() -> MpiLibrary:
    try:
        return find_mpi()
    except InputError as error:
        raise UnjoinedError(str(error)) from None
