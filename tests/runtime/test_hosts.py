"""Two hosts, as namespaces of this machine that reach only each other."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.samples import (
    AS_ROOT,
    GRAPHSHARD,
    ROOT,
    all_end,
    check_decoder,
    decoder_feed,
    open_mpi,
    save_decoder,
)
from tests.training.reference import assert_agrees, train_in_torch
from tests.training.toys import Decoder

pytestmark = pytest.mark.full
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
NAMESPACES = ["--net", "--mount", "--uts", "--ipc"]
CUT_LINK = """
import sys, time
import graphshard
from tests.runtime.samples import decoder_feed

with graphshard.Session(sys.argv[1], hostfile=sys.argv[2], transport=sys.argv[3]) as session:
    session.run(None, decoder_feed([1, 2]))
    print("running", flush=True)
    while True:
        session.run(None, decoder_feed([1, 2]))
"""


class Hosts:
    """Each sees the model's folder with only its own rank's weight files, and its own TMPDIR."""

    def __init__(self, root, cleanup):
        self.root, self.model, self.hostfile = root, root / "model" / "out.onnx", root / "hosts"
        self.model.parent.mkdir()
        save_decoder(self.model)
        self.hostfile.write_text("\n".join(ADDRESSES))
        self.pids = []
        for number in 0, 1:
            others = shutil.ignore_patterns(f"*.x-{1 - number}.safetensors")
            own = shutil.copytree(self.model.parent, root / f"host{number}", ignore=others)
            holder = subprocess.Popen(
                ["unshare", *NAMESPACES, "sh", "-c", "echo; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            cleanup.enter_context(holder)
            if not holder.stdout.readline():
                pytest.skip("cannot make namespaces")
            self.pids.append(str(holder.pid))
            self.do(number, "mount", "--bind", own, self.model.parent)
            self.do(number, "mount", "-t", "sysfs", "sysfs", "/sys")  # MPI finds the wire there
            scratch = root / f"scratch{number}"
            scratch.mkdir()
            self.do(number, "mount", "--bind", scratch, root / "scratch0")
            self.do(number, "hostname", f"host{number}")
        self.do(
            0, "ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", self.pids[1]
        )
        for number, address in enumerate(ADDRESSES):
            self.do(number, "ip", "address", "add", f"{address}/24", "dev", "wire")
            for device in "lo", "wire":
                self.do(number, "ip", "link", "set", device, "up")
        for number in 0, 1:  # a link takes up to a second to run, and until then MPI ignores it
            wait = "until ip link show wire | grep -q 'state UP'; do sleep 0.05; done"
            self.do(number, "timeout", "60", "sh", "-c", wait)
        # It is called as `ssh [-x] HOST COMMAND`. Like a real remote command, it outlives its ssh.
        ssh, there = root / "ssh", " ".join(self.on(1))
        ssh.write_text(
            f'#!/bin/sh\n[ "$1" = -x ] && shift\nshift\nexec setsid -fw {there} sh -c "$*"\n'
        )
        ssh.chmod(0o700)
        self.environment = (
            os.environ
            | AS_ROOT
            | {
                "HYDRA_LAUNCHER": "ssh",
                "HYDRA_LAUNCHER_EXEC": str(ssh),
                "PRTE_MCA_plm_ssh_agent": str(ssh),
                "PYTHONPATH": str(ROOT),
                "TMPDIR": str(root / "scratch0"),
                "UCX_TLS": "self,tcp",  # the hosts share memory, but are to use the wire
            }
        )

    def on(self, number):
        return ["nsenter", "--target", self.pids[number], *NAMESPACES]

    def do(self, number, *command):
        subprocess.run([*self.on(number), *command], check=True)

    def start(self, *command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*self.on(0), *command], env=self.environment, **pipes)

    def processes(self):
        networks = {Path(f"/proc/{pid}/ns/net").readlink() for pid in self.pids}
        found = []
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with suppress(OSError):
                if link.readlink() in networks and link.parts[2] not in self.pids:
                    found.append(link.parts[2])
        return found


@pytest.fixture
def hosts(tmp_path):
    if os.geteuid() or not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("needs root, util-linux and iproute2")
    with ExitStack() as cleanup:
        yield Hosts(tmp_path, cleanup)


@pytest.fixture(params=["mpi", "torch"])
def transport(request):
    return request.param


def test_each_host_needs_only_its_own_weight_files(hosts, transport):
    check_run(hosts, sys.executable, transport)


def test_open_mpi_takes_a_hostfile(hosts):
    check_run(hosts, open_mpi() / "python", "mpi")


def check_run(hosts, python, transport):
    feed, inputs, outputs = decoder_feed([1, 2, 3]), hosts.root / "in.npz", hosts.root / "out.npz"
    np.savez(inputs, **feed)
    options = ["--hostfile", hosts.hostfile, "--transport", transport]
    files = [hosts.model, "--inputs", inputs, "--outputs", outputs]
    run = hosts.start(python, "-m", "graphshard", "run", *files, *options)
    said, _ = run.communicate(timeout=120)
    assert run.returncode == 0, said
    with np.load(outputs) as found:
        check_decoder(found.values(), feed)
    assert all_end(hosts.processes())


def test_training_follows_torch(hosts, transport):
    module, batch = Decoder(), Decoder.data(3)
    expected, _ = train_in_torch(module, 3 * [batch], loss="causal-lm", lr=0.01)
    source, trained = module.export(hosts.root / "in.onnx"), hosts.root / "trained.onnx"
    np.savez(hosts.root / "data.npz", **batch)
    options = "--mesh tp=2 --loss causal-lm --lr 0.01 --batch-size 3 --steps 3 --transport"
    files = [source, trained, "--data", hosts.root / "data.npz", "--hostfile", hosts.hostfile]
    train = hosts.start(*GRAPHSHARD, "train", *files, *options.split(), transport)
    said, _ = train.communicate(timeout=120)
    assert train.returncode == 0, said
    assert_agrees(trained, expected, batch)


def test_launch(hosts, transport):
    script = hosts.root / "script.py"
    script.write_text(f"""if True:
        import os, graphshard
        from tests.runtime.samples import check_decoder, decoder_feed
        feed = decoder_feed([1, 2, 3])
        check_decoder(graphshard.run({str(hosts.model)!r}, feed).values(), feed)
        print(os.uname().nodename, *map(os.getenv, ["LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"]))
    """)
    options = ["-n", "2", "--hostfile", hosts.hostfile, "--transport", transport]
    said, _ = hosts.start(*GRAPHSHARD, "launch", *options, script).communicate(timeout=120)
    lines = [line for line in said.splitlines() if "[c10d]" not in line]  # it misses a name server
    assert sorted(lines) == [f"[{n}] host{n} 0 2 {ADDRESSES[0]}" for n in (0, 1)]


def test_a_cut_link_is_an_error_and_ends_the_ranks_on_both_sides(hosts, transport):
    run = hosts.start(sys.executable, "-c", CUT_LINK, hosts.model, hosts.hostfile, transport)
    assert run.stdout.readline() == "running\n"
    pids, began = hosts.processes(), time.monotonic()
    hosts.do(1, "ip", "link", "set", "wire", "down")
    said, _ = run.communicate(timeout=60)
    assert "RunError: lost contact with rank 1" in said
    assert all_end(pids, 30)
    assert time.monotonic() - began < 30
