"""A real Slurm of one node, in namespaces of its own: it reaches nothing, and outlives no test."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

PROGRAMS = ["unshare", "nsenter", "ip", "munged", "slurmctld", "slurmd", "srun"]
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=node NodeAddr=127.0.0.1 CPUs=16 State=IDLE
PartitionName=all Nodes=node Default=YES
"""
# With no other address than 127.0.0.1, getaddrinfo takes the host to have no IPv4.
BOOT = """
set -e
hostname node
ip link set lo up
ip address add 10.77.0.1/32 dev lo
echo 127.0.0.1 localhost node > hosts
mount --bind hosts /etc/hosts
mount -t tmpfs tmpfs /dev/shm
head -c 64 /dev/urandom > munge.key
munged --foreground --force --key-file munge.key --socket "$PWD/munge.socket" \
    --pid-file munge.pid --seed-file munge.seed >&2 &
timeout 60 sh -c 'until [ -S munge.socket ]; do sleep 0.05; done'
slurmctld -D >&2 &
slurmd -D >&2 &
timeout 60 sh -c 'until srun --immediate=1 true; do sleep 0.1; done'
echo ready
read -r _
"""


@contextmanager
def one_node(folder):
    """Yields the start of a command that runs there.

    The shell is its namespace's first process, so all others end when its input is closed.
    """
    if os.geteuid() or not all(map(shutil.which, PROGRAMS)):
        pytest.skip("needs root, iproute2, and the Slurm and munge that .ci/run installs")
    if not any(Path("/usr/lib").glob("*/pmix*/lib/libpmix.so")):
        pytest.skip("needs the libpmix-dev that .ci/run installs")
    spaces = ["--net", "--mount", "--uts", "--pid"]
    if subprocess.run(["unshare", *spaces, "--fork", "true"]).returncode:
        pytest.skip("cannot make namespaces")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    within = ["env", f"SLURM_CONF={folder}/slurm.conf"]
    boot = ["unshare", *spaces, "--mount-proc", "--kill-child", *within, "sh", "-c", BOOT]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(boot, cwd=folder, stderr=log, **pipes) as node,
    ):
        assert node.stdout.readline(), (folder / "log").read_text()
        own = Path(f"/proc/{node.pid}/ns")
        files = {"net": "net", "mount": "mnt", "uts": "uts", "pid": "pid_for_children"}
        yield ["nsenter", *(f"--{kind}={own / file}" for kind, file in files.items()), *within]
