"""Scripts under `graphshard launch`, mpiexec and torchrun."""

import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import graphshard
from graphshard import InputError, Mesh, RunError
from graphshard.runtime.launch.hosts import place_ranks
from graphshard.runtime.launch.joining import shared_memory_lack
from graphshard.runtime.launch.launcher import STORE_FILE, Launcher, find_launcher, is_writer
from graphshard.runtime.launch.mpi import find_mpi
from tests.format.handmade import run_stock
from tests.runtime.samples import (
    GRAPHSHARD,
    ROOT,
    all_end,
    check_decoder,
    decoder_feed,
    save_decoder,
    save_unweighted,
)

MPIEXEC = [find_mpi().mpiexec("gforker"), "-n", "2"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
LAUNCHERS = {
    "launch": [*GRAPHSHARD, "launch", "-n", "2"],
    "launch-torch": [*GRAPHSHARD, "launch", "-n", "2", "--transport", "torch"],
    "mpiexec": [*MPIEXEC, sys.executable],
    "hydra": [find_mpi().mpiexec("hydra"), "-n", "2", sys.executable],
    "torchrun": [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1"],
}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture
def folder(tmp_path):
    save_decoder(tmp_path / "out.onnx")
    save_decoder(tmp_path / "other.onnx", scale=2)
    save_unweighted(tmp_path / "four.onnx", "g (float x) => (float x) {}", Mesh("x=4"))
    return tmp_path


def run(*command):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "UCX_TLS": "self,sm"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def play(launcher, scene, folder):
    return run(*LAUNCHERS[launcher], Path(__file__).with_name("joining.py"), scene, folder)


@pytest.mark.parametrize("launcher", ["launch", *map(full, ["launch-torch", "hydra", "torchrun"])])
def test_sessions_join_and_all_ranks_raise_the_same_errors(launcher, folder):
    done = play(launcher, "works", folder)
    assert done.returncode == 0, done.stderr
    errors = (folder / "errors-0.txt").read_text()
    assert errors == (folder / "errors-1.txt").read_text()
    expected = [
        r"an index is out of range .*\(rank 1\)",
        r"the model has no input 'extra'.*\(rank 1\)",
        r"every rank must make the same calls.* ids \[1\]",
        r"every rank .* rank 0 .* the model \w{12} on the mesh x=2, and rank 1 .* the model",
        r"cannot read .*absent.onnx.*\(rank 1\)",
        r".* started 2 ranks, but the mesh x=4 has 4",
    ]
    for pattern, error in zip(expected, errors.splitlines(), strict=True):
        assert re.match(f"InputError {pattern}", error)
    assert [path.name for path in folder.glob("written-*")] == ["written-0.npz"]


@pytest.mark.parametrize(
    ("launcher", "scene", "message"),
    [
        full("launch", "exits-3", "error: rank 1 exited with status 3"),
        full("launch", "raises", "[1] ValueError: a bug of the script's"),
        full("launch-torch", "stalls", "by which ranks start `run` has waited 2 s"),
        full("mpiexec", "exits-0", "rank 1 has exited while the others go on"),
        full("hydra", "exits-3", "rank 1 has exited while the others go on"),
        full("hydra", "raises", "ValueError: a bug of the script's"),
        full("hydra", "stalls", "by which ranks start `run` has waited 2 s"),
        full("torchrun", "exits-0", "lost another rank"),
    ],
)
def test_a_rank_that_leaves_hangs_no_other(launcher, scene, message, folder):
    done = play(launcher, scene, folder)
    assert done.returncode != 0
    assert done.stderr.count(message) == 1, done.stderr


def test_a_rank_does_not_abort_before_its_output_is_read():
    text = """
from graphshard.runtime.rpc import joined
joined._DELIVERY_SECONDS = 600
print("why")
joined._deliver_output()
"""
    with subprocess.Popen([sys.executable, "-c", text], cwd=ROOT, stdout=subprocess.PIPE) as rank:
        select.select([rank.stdout], [], [])
        with pytest.raises(subprocess.TimeoutExpired):
            rank.wait(1)
        assert rank.stdout.read() == b"why\n"


@pytest.mark.full
@pytest.mark.parametrize("transport", ["mpi", "torch"])
def test_the_run_command_joins_and_tells_an_error_once(folder, transport):
    def run_on(ids):
        np.savez(folder / "in.npz", **decoder_feed(ids))
        files = ["--inputs", folder / "in.npz", "--outputs", folder / "out.npz"]
        hydra = [find_mpi().mpiexec("hydra"), "-n", "2"]
        return run(
            *hydra, *GRAPHSHARD, "run", folder / "out.onnx", *files, "--transport", transport
        )

    done = run_on([1, 50])
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.stderr
    assert not (folder / "out.npz").exists()
    assert run_on([1, 2]).stdout.count("wrote") == 1
    with np.load(folder / "out.npz") as outputs:
        check_decoder(outputs.values(), decoder_feed([1, 2]))


@pytest.mark.full
def test_the_torchrun_example(corpus, tmp_path):
    source, inputs = corpus("wan_t2d") / "model.onnx", corpus("wan_t2d") / "inputs.npz"
    graphshard.rewrite(source, tmp_path / "wan.onnx", mesh="cp=2")
    files = [tmp_path / "wan.onnx", inputs, tmp_path / "latents.npy"]
    done = run(*LAUNCHERS["torchrun"], ROOT / "examples" / "wan_torchrun.py", *files, "--steps=2")
    assert done.returncode == 0, done.stderr
    feed = dict(np.load(inputs))
    for level in 1000, 500:
        feed["timestep"] = np.full_like(feed["timestep"], level)
        feed["hidden_states"] = feed["hidden_states"] - run_stock(source, **feed)[0] / 2
    largest = np.abs(feed["hidden_states"]).max()
    np.testing.assert_allclose(np.load(files[2]), feed["hidden_states"], atol=1e-4 * largest)


def script(tmp_path, text):
    (tmp_path / "helper.py").write_text("import os\nRANK = int(os.environ['RANK'])")
    path = tmp_path / "my script.py"
    path.write_text("import os, signal, subprocess, sys, time\nfrom helper import RANK\n" + text)
    return path


def test_launch_labels_output_and_passes_arguments_as_they_are(tmp_path):
    text = """
print(RANK, os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"], __name__, sys.argv[1:])
print("no end of line", end="", file=sys.stderr)
"""
    arguments = ["-n", "5", "--help", "$HOME; a b", ":", "--"]
    done = run(*GRAPHSHARD, "launch", "-n", "3", script(tmp_path, text), *arguments)
    assert done.returncode == 0
    assert sorted(done.stdout.splitlines()) == [
        f"[{rank}] {rank} {rank} 3 __main__ {arguments}" for rank in range(3)
    ]
    assert sorted(done.stderr.splitlines()) == [f"[{rank}] no end of line" for rank in range(3)]


def test_launch_reports_the_first_failure_and_leaves_no_orphan(tmp_path, capsys):
    text = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
open(f"{sys.argv[1]}/{RANK}", "w").close()
while not RANK or not os.path.exists(f"{sys.argv[1]}/0"):
    time.sleep(0.01)
sys.exit(7)
"""
    with pytest.raises(RunError, match=r"^rank 1 exited with status 7$"):
        graphshard.launch(script(tmp_path, text), [str(tmp_path)], ranks=2)
    pids = re.findall(r" (\d+)", capsys.readouterr().out)
    assert len(pids) == 4
    assert all_end(pids)


@pytest.mark.parametrize("ending", [signal.SIGTERM, full(signal.SIGINT), full(signal.SIGKILL)])
def test_launch_passes_signals_on(tmp_path, ending):
    text = """
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"poked\\n"))
for number in signal.SIGTERM, signal.SIGINT:
    signal.signal(number, lambda number, _: (time.sleep(RANK / 3), sys.exit(f"saved {number}")))
print(os.getpid())
time.sleep(600)
"""
    command = [*GRAPHSHARD, "launch", "-n", "2", script(tmp_path, text)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as launch:
        pids = [launch.stdout.readline().split()[1] for _ in range(2)]
        launch.send_signal(signal.SIGUSR1)
        assert [launch.stdout.readline()[4:] for _ in range(2)] == 2 * ["poked\n"]
        launch.send_signal(ending)
        assert all_end(pids)
        if ending != signal.SIGKILL:
            *saved, error = launch.stdout.read().splitlines()
            assert sorted(saved) == [f"[{rank}] saved {ending.value}" for rank in range(2)]
            assert error == f"error: stopped by {ending.name}"


def test_launch_refuses_bad_input(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        graphshard.launch(tmp_path / "absent.py", ranks=2)
    with pytest.raises(InputError, match="from 1 to 4,096"):
        graphshard.launch(__file__, ranks=0)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("RANK=1 WORLD_SIZE=2", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", None),  # a batch script
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", None),  # srun --pty bash
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMI_RANK=0 PMI_SIZE=1", None),  # with --mpi=pmi2
        (
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMI_RANK=0 PMI_SIZE=2",
            ("mpiexec", 0, 2, 0, "mpi"),
        ),
        (
            "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)",
            ("srun", 3, 4, 2, "mpi"),
        ),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", ("mpiexec", 0, 1, 0, "mpi")),
        (
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=3 RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 "
            "MASTER_ADDR=a",
            ("torchrun", 1, 2, 2, "torch"),
        ),
    ],
)
def test_finding_the_launcher(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(entry.split("=") for entry in variables.split()))
    assert find_launcher() == (expected and Launcher(*expected))
    assert is_writer() == (not expected or expected[1] == 0)


@pytest.mark.parametrize(
    ("ranks", "free", "is_own", "fits"),
    [(12, 64, True, True), (12, 7, False, True), (12, 7, True, False), (13, 64, False, False)],
)
def test_how_many_ranks_fit_dockers_dev_shm(monkeypatch, ranks, free, is_own, fits):
    """Another launcher's early ranks may have taken their share when a late one looks."""
    monkeypatch.setattr(os, "environ", {STORE_FILE: "store"} if is_own else {})
    usage = SimpleNamespace(total=64 << 20, free=free << 20)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    assert (shared_memory_lack(Launcher("any", 0, ranks, ranks, "mpi")) is None) == fits


def test_hostfiles(tmp_path):
    path = tmp_path / "hosts"
    path.write_bytes("\ufeff# ours\r\n a : 2 \r\n\r\nB slots=3  # big\r\nA\r\nc\r\n".encode())
    assert place_ranks(str(path), 5) == {"a": 3, "b": 2}
    with pytest.raises(InputError, match="slots for 7 of the 8 ranks"):
        place_ranks(str(path), 8)
    path.write_text("a\n-oProxyCommand=x")
    with pytest.raises(InputError, match="line 2: write HOST"):
        place_ranks(str(path), 1)
