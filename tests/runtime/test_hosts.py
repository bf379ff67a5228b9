"""Two hosts, as namespaces of this machine that reach only each other."""

import shutil
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.samples import (
    AS_ROOT,
    GRAPHSHARD,
    all_end,
    check_decoder,
    decoder_feed,
    open_mpi,
    save_decoder,
)
from tests.training.reference import assert_agrees, train_in_torch
from tests.training.toys import Decoder
from tools.hosts import ADDRESSES, NEEDS, Hosts, can_make_hosts

pytestmark = pytest.mark.full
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


class DecoderHosts(Hosts):
    """Each sees the model's folder with only its own rank's weight files."""

    def __init__(self, root, cleanup):
        super().__init__(root, cleanup)
        self.environment |= AS_ROOT
        self.model = root / "model" / "out.onnx"
        self.model.parent.mkdir()
        save_decoder(self.model)
        for number in 0, 1:
            others = shutil.ignore_patterns(f"*.x-{1 - number}.safetensors")
            own = shutil.copytree(self.model.parent, root / f"host{number}", ignore=others)
            self.do(number, "mount", "--bind", own, self.model.parent)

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
    if not can_make_hosts():
        pytest.skip(f"needs {NEEDS}")
    with ExitStack() as cleanup:
        yield DecoderHosts(tmp_path, cleanup)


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
