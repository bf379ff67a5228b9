"""Whether a launcher started this process as one of its ranks, and which."""

import os
from dataclasses import dataclass

from graphshard.errors import InputError

# What graphshard's own launcher adds to a rank's environment.
TRANSPORT = "GRAPHSHARD_TRANSPORT"
STORE_FILE = "GRAPHSHARD_STORE_FILE"
# Keeps the MPICH wheel on shared memory. By default it listens on every interface.
ONE_HOST_SETTINGS = {"UCX_TLS": "self,sm"}

# Each launcher's variables: the rank, the number of ranks, and the number on this host. One
# launcher may run within another, so the innermost comes first.
_VARIABLES = [
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
]


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    size: int
    on_one_host: bool
    transport: str  # the one to use unless the user names another


def find_launcher() -> Launcher | None:
    env = os.environ
    for name, rank, size, local_size in _VARIABLES:
        if rank not in env or size not in env:
            continue
        if not (env[rank].isdecimal() and env[size].isdecimal()):
            raise InputError(f"{rank} and {size} are {env[rank]!r} and {env[size]!r}, not numbers")
        # One task of srun is a shell or a script that has the whole allocation to itself.
        if (name == "srun" and env[size] == "1") or (
            name == "torchrun" and "MASTER_ADDR" not in env
        ):
            continue
        transport = "torch" if name == "torchrun" else "mpi"
        if TRANSPORT in env and name == "torchrun":
            name, transport = "graphshard launch", env[TRANSPORT]
        on_one_host = env.get(local_size) == env[size]
        return Launcher(name, int(env[rank]), int(env[size]), on_one_host, transport)
    return None


def is_writer() -> bool:
    """Whether this process writes files and prints: under a launcher, only rank 0 does."""
    launcher = find_launcher()
    return launcher is None or launcher.rank == 0
