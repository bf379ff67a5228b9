"""A real Slurm and a real Open MPI. All of it runs in the namespaces of the Slurm node."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.samples import AS_ROOT, ROOT, check_decoder, decoder_feed, open_mpi, save_decoder
from tests.runtime.slurm import one_node

pytestmark = pytest.mark.full
PYTHON, FEED = sys.executable, decoder_feed([1, 2, 3])
JOINING = Path(__file__).with_name("joining.py")
OWN_RANKS = """
import os, sys
from graphshard import Mesh
from graphshard.runtime.options import Options
from graphshard.runtime.rpc.ranks import open_ranks
from tests.runtime.residents import Probe

cores, options = os.sched_getaffinity(0), Options.checked()
ranks = open_ranks(Probe, False, mesh=Mesh({"a": int(sys.argv[1])}), options=options)
"""


class Node:
    def __init__(self, enter, folder):
        self.enter, self.folder = enter, folder
        save_decoder(folder / "out.onnx")
        np.savez(folder / "in.npz", **FEED)

    def run(self, *command, **variables):
        environment = os.environ | AS_ROOT | {"PYTHONPATH": str(ROOT)} | variables
        pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run([*self.enter, *command], env=environment, timeout=90, **pipes)

    def infer(self, *start, flags=(), **variables):
        """Returns None if the outputs are right, and else what the command said."""
        outputs = self.folder / "out.npz"
        outputs.unlink(missing_ok=True)
        files = [self.folder / "out.onnx", "--inputs", self.folder / "in.npz", "--outputs", outputs]
        done = self.run(*start, "-m", "graphshard", "run", *files, *flags, **variables)
        assert self.run("ls", "/dev/shm").stdout == ""
        if done.returncode:
            return done.stderr
        assert done.stdout.count("wrote") == 1
        with np.load(outputs) as found:
            check_decoder(found.values(), FEED)
        return None


@pytest.fixture(scope="module")
def node():
    # pytest's own folder has too long a path for Slurm's sockets.
    with tempfile.TemporaryDirectory() as folder, one_node(Path(folder)) as enter:
        yield Node(enter, Path(folder))


@pytest.mark.parametrize("step", ["-n1 --mpi=pmix", "-n1 --mpi=pmi2", "-n2 --mpi=pmi2"])
def test_one_task_starts_its_own_ranks_and_two_join(node, step):
    assert node.infer("srun", *step.split(), PYTHON) is None


def test_mpiexec_within_a_pmix_step(node):
    mpiexec = Path(PYTHON).with_name("mpiexec.gforker")
    assert node.infer("srun", "-n1", "--mpi=pmix", mpiexec, "-n", "2", PYTHON) is None


@pytest.mark.parametrize("protocol", ["pmix", "none"])
def test_a_step_that_mpich_cannot_join_says_what_to_do(node, protocol):
    # A system's own Open MPI would be taken, were no library named.
    library = {"MPI4PY_LIBMPI": str(Path(sys.prefix, "lib", "libmpi.so.12"))}
    said = node.infer("srun", "-n2", f"--mpi={protocol}", PYTHON, **library)
    assert "error: srun started 2 ranks, but" in said
    assert "use `srun --mpi=pmi2`" in said
    assert "Abort" not in said


def test_the_doctor_joins_a_step(node):
    done = node.run("srun", "-n3", "--mpi=pmi2", PYTHON, "-m", "graphshard", "doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("cpu over mpi: 3 ranks on node") == 1


def test_the_torch_transport_needs_no_mpi(node):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    step = ["srun", "-n2", "--mpi=pmix", PYTHON]
    assert node.infer(*step, flags=["--transport", "torch"], **place) is None


def test_at_exit_ranks_wait_for_a_slow_one_but_not_for_a_dead_one(node):
    step = ["srun", "-n2", "--mpi=pmi2", PYTHON, JOINING]
    done = node.run(*step, "lingers", node.folder)
    assert (done.returncode, done.stdout) == (0, 2 * "finished\n"), done.stderr
    done = node.run(*step, "killed-last", node.folder)
    assert done.returncode
    assert "no sign of life for 1 s" in done.stderr


def test_a_pmix_step_takes_open_mpi_from_the_loaders_path(node):
    library = {"LD_LIBRARY_PATH": str(open_mpi().with_name("lib"))}
    assert node.infer("srun", "-n2", "--mpi=pmix", PYTHON, **library) is None


def test_open_mpis_mpirun_with_the_mpich_wheel_installed(node):
    assert node.infer(open_mpi() / "mpirun", "--oversubscribe", "-n", "2", PYTHON) is None


def test_open_mpi_starts_ranks_within_a_step_though_the_wheels_mpiexec_is_first(node):
    variables = {
        "MPI4PY_LIBMPI": str(open_mpi().with_name("lib") / "libmpi.so.40"),
        "PATH": f"{Path(PYTHON).parent}:{os.environ['PATH']}",
    }
    assert node.infer("srun", "-n1", "--mpi=pmix", PYTHON, **variables) is None


def test_open_mpi_starts_more_ranks_than_cores_and_binds_none(node):
    text = """
found = ranks.call(Probe.processes)
assert [os.sched_getaffinity(pid) for pid, _ in found] == 3 * [cores]
assert ranks.call(Probe.cut_off, "exchange", None) == [0, 1, 2]
os.kill(found[1][0], 9)
ranks.call(Probe.processes)
"""
    two = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    done = node.run("taskset", "-c", two, open_mpi() / "python", "-c", OWN_RANKS + text, "3")
    assert "RunError: rank 1 was killed by SIGKILL" in done.stderr
    assert node.run("ls", "/dev/shm").stdout == ""


def test_open_mpi_moves_more_than_two_gigabytes(node):
    text = """
n = 2**29 + 8
assert ranks.call(Probe.large, "AllGather", n) == 2 * [[n, [1], [7], n + 6]]
assert ranks.call(Probe.large, "Permute", n) == [[0, [], [], 0], [n, [1], [7], n + 6]]
"""
    done = node.run(open_mpi() / "python", "-c", OWN_RANKS + text, "2")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("step", ["", "srun -n2 --mpi=pmi2"])
def test_a_full_dev_shm_is_named_and_nothing_is_left_in_it(node, step):
    assert node.run("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "/dev/shm").returncode == 0
    try:
        said = node.infer(*step.split(), PYTHON)
    finally:
        node.run("umount", "/dev/shm")
    assert "error: /dev/shm on node has 1 MB free, and MPI needs 11 MB" in said
