"""The MPI library that mpi4py loads, and how its mpiexec starts ranks."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from graphshard.errors import InputError

LIBRARY = "MPI4PY_LIBMPI"
# Keeps MPI on shared memory. By default MPICH and Open MPI listen on every interface.
ONE_HOST_SETTINGS = {"UCX_TLS": "self,sm", "OMPI_MCA_btl": "^tcp"}
_OPEN_MPI = "Open MPI"
_PROBE = """
import ctypes, json, mpi4py, re
mpi4py.rc.initialize = False
from mpi4py import MPI
loaded = re.search(r"/.*/libmpi[^/]*[.]so.*", open("/proc/self/maps").read())
has_pmix = hasattr(ctypes.CDLL(MPI.__file__), "PMIx_Init")
print(json.dumps([MPI.get_vendor()[0], loaded[0] if loaded else "", has_pmix]))
"""


class MpiLibrary(NamedTuple):
    vendor: str
    path: str
    has_pmix: bool

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == _OPEN_MPI

    def command(self, ranks: int) -> list[str]:
        """Starts the program that follows it on this host, whatever a scheduler has allotted."""
        if not self.is_open_mpi:  # unlike Hydra, gforker opens no port
            return [self.mpiexec("gforker"), "-n", str(ranks)]
        unscheduled = ["--mca", "ras", "^slurm", "--mca", "plm", "^slurm"]
        return [*self._open_mpi_command(ranks), *unscheduled]

    def command_on(self, hosts: Mapping[str, int], address: str, names: Iterable[str]) -> list[str]:
        """The `hosts` reach this one at `address`, and get the variables called `names`."""
        slots, ranks = ",".join(f"{host}:{n}" for host, n in hosts.items()), sum(hosts.values())
        if not self.is_open_mpi:
            return [self.mpiexec("hydra"), "-localhost", address, "-hosts", slots, "-n", str(ranks)]
        passed = [word for name in names if name.isidentifier() for word in ("-x", name)]
        return [*self._open_mpi_command(ranks), "--host", slots, "--map-by", "slot", *passed]

    def mpiexec(self, variant: str) -> str:
        """This library's own: another MPI's, such as the wheel's, may come first on PATH."""
        for folder in str(Path(self.path).parent.with_name("bin")), *os.get_exec_path():
            for name in f"mpiexec.{variant}", "mpiexec":
                found = shutil.which(name, path=folder)
                if found and (name != "mpiexec" or _is_open_mpis(found) == self.is_open_mpi):
                    return found
        raise InputError(f"cannot find the mpiexec of {self.vendor} ({self.path}): put it on PATH")

    def _open_mpi_command(self, ranks: int) -> list[str]:
        # graphshard shares out the cores itself.
        return [self.mpiexec("openmpi"), "-n", str(ranks), "--bind-to", "none", "--oversubscribe"]


def find_mpi() -> MpiLibrary:
    """Loads nothing into this process."""
    named, wheel = os.environ.get(LIBRARY), Path(sys.prefix, "lib", "mpich")
    if not named and wheel.is_dir():
        return MpiLibrary("MPICH", str(wheel.with_name("libmpi.so.12")), has_pmix=False)
    return _probe(named)


@cache
def _probe(named: str | None) -> MpiLibrary:
    done = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True)
    if done.returncode:
        remedy = f"{LIBRARY} is {named!r}" if named else "run `pip install mpich`"
        why = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"mpi4py cannot load MPI ({why}): {remedy}")
    return MpiLibrary(*json.loads(done.stdout.splitlines()[-1]))


@cache
def _is_open_mpis(mpiexec: str) -> bool:
    said = subprocess.run([mpiexec, "--version"], capture_output=True, stdin=subprocess.DEVNULL)
    return b"open-mpi.org" in said.stdout + said.stderr
