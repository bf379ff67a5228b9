"""Whether a launcher started this process as one of its ranks, and which."""

import os
import re
from dataclasses import dataclass

from graphshard.errors import InputError

# What graphshard's own launcher adds to a rank's environment.
TRANSPORT = "GRAPHSHARD_TRANSPORT"
STORE_FILE = "GRAPHSHARD_STORE_FILE"

# Each launcher's variables: the rank, the number of ranks, and the number on this host. One
# launcher may run within another, so the innermost comes first.
_VARIABLES = [
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
]
# How a launcher tells MPI its place. The others of PMIx's are a user's settings.
_OWN_VARIABLES = re.compile(r"PMI_|PMIX_(?!MCA_|\w*PREFIX$)|OMPI_COMM_WORLD_|MPI_LOCAL")


class UnjoinedError(InputError):
    """This rank cannot reach the others, so each must tell the user itself."""


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    size: int
    local_size: int  # the ranks on this host, or 0 if the launcher does not say
    transport: str  # the one to use unless the user names another

    @property
    def on_one_host(self) -> bool:
        return self.local_size == self.size


def find_launcher() -> Launcher | None:
    env = os.environ
    for name, rank, size, local_size in _VARIABLES:
        if rank not in env or size not in env:
            continue
        if not (env[rank].isdecimal() and env[size].isdecimal()):
            raise InputError(f"{rank} and {size} are {env[rank]!r} and {env[size]!r}, not numbers")
        if rank == "PMI_RANK" and local_size not in env and _is_task(env[rank], env[size]):
            continue  # `srun --mpi=pmi2` sets these too
        # One task of srun is a shell or a script that has the whole allocation to itself.
        if (name == "srun" and env[size] == "1") or (
            name == "torchrun" and "MASTER_ADDR" not in env
        ):
            continue
        transport = "torch" if name == "torchrun" else "mpi"
        if TRANSPORT in env and name == "torchrun":
            name, transport = "graphshard launch", env[TRANSPORT]
        local = re.match(r"\d*", env.get(local_size, ""))  # srun may write "4(x2),3"
        local_ranks = int(local[0]) if local and local[0] else 0
        return Launcher(name, int(env[rank]), int(env[size]), local_ranks, transport)
    return None


def _is_task(rank: str, size: str) -> bool:
    return [rank, size] == [os.environ.get(n) for n in ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]


def fresh_environment() -> dict[str, str]:
    """This process's, for ranks that must not take a surrounding job step for their own."""
    return {name: text for name, text in os.environ.items() if not _OWN_VARIABLES.match(name)}


def is_writer() -> bool:
    """Whether this process writes files and prints: under a launcher, only rank 0 does."""
    launcher = find_launcher()
    return launcher is None or launcher.rank == 0
